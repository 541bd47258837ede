//! Just enough of an HTTP client to read the admin server.

use std::io::{Read, Write};

use super::tcp;

pub struct Response {
    pub status: u16,
    pub body: String,
}

impl Response {
    #[track_caller]
    pub(super) fn parse(response: &str) -> Self {
        let (head, body) = response.split_once("\r\n\r\n").expect("not an HTTP response");
        Self { status: head.split(' ').nth(1).unwrap().parse().unwrap(), body: body.to_owned() }
    }
}

#[track_caller]
pub fn get(address: &str, path: &str) -> Response {
    get_with(address, path, &[])
}

/// Each of `headers` is `Name: value`.
#[track_caller]
pub fn get_with(address: &str, path: &str, headers: &[&str]) -> Response {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let mut stream = tcp::connect(address);
    // Version 1.0 has no chunks, and ends the body by closing.
    let request = format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n{headers}\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    Response::parse(&response)
}
