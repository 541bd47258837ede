//! Reads certificates, keys and revocation lists from PEM files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::certificate::X509Certificate;

use super::PROVIDER;

const MAX_FILE_BYTES: u64 = 64 << 20;

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    sections(path, &read(path)?, "certificate")
}

pub fn revocations(
    path: Option<&Path>,
) -> Result<Vec<CertificateRevocationListDer<'static>>, String> {
    path.map_or(Ok(Vec::new()), |path| sections(path, &read(path)?, "revocation list"))
}

pub fn identity(chain_path: &Path, key_path: &Path) -> Result<CertifiedKey, String> {
    let (chain, pem) = (certificates(chain_path)?, read(key_path)?);
    let (chain_name, key_name) = (chain_path.display(), key_path.display());
    let text = String::from_utf8_lossy(&pem);
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(format!(
            "the key in {key_name} is encrypted; write a plain copy with `openssl pkey`"
        ));
    }
    let key = sections::<PrivateKeyDer>(key_path, &pem, "private key")?.swap_remove(0);
    let key = PROVIDER.key_provider.load_private_key(key).map_err(|_| {
        format!(
            "the key in {key_name} is damaged, or is not RSA of 2048 to 4096 bits, ECDSA on P-256 \
             or P-384, or Ed25519"
        )
    })?;
    // rustls's own comparison refuses version 1 certificates, which clients do accept.
    let leaf = parse(&chain[0])
        .ok_or_else(|| format!("the first certificate in {chain_name} is damaged"))?;
    if key.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
        return Err(format!(
            "the key in {key_name} does not match the first certificate in {chain_name}"
        ));
    }
    Ok(CertifiedKey::new(chain, key))
}

pub fn parse<'a>(certificate: &'a CertificateDer) -> Option<X509Certificate<'a>> {
    x509_parser::parse_x509_certificate(certificate).ok().map(|(_, parsed)| parsed)
}

/// Never empty.
fn sections<T: PemObject>(path: &Path, pem: &[u8], kind: &str) -> Result<Vec<T>, String> {
    match T::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => {
            Err(format!("{} holds no {kind} in PEM form", path.display()))
        }
        Ok(found) => Ok(found),
        // The error can quote a line, which may be part of a key.
        Err(_) => Err(format!(
            "{} is damaged: a PEM section is cut short or is not base64",
            path.display()
        )),
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{} is larger than 64 MiB", path.display()));
    }
    Ok(bytes)
}

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub fn system_bundle() -> Option<std::path::PathBuf> {
    let chosen = std::env::var_os("SSL_CERT_FILE").filter(|path| !path.is_empty());
    let usual =
        || SYSTEM_BUNDLES.into_iter().map(std::path::PathBuf::from).find(|path| path.exists());
    chosen.map(std::path::PathBuf::from).or_else(usual)
}
