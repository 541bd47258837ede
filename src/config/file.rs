//! The shape of the YAML file. A map's first key is the one that a plain value sets.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::de::At;
use super::values::{Count, DnsServer, LabelText, ListenIp, Parsed, PoolName, Span};
use crate::plan::{
    AddressFamily, AddressType, Balance, Bind, Field, HostPort, Port, PortRange, Weight,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct File {
    pub kubernetes: Kubernetes,
    pub admin: Admin,
    pub health: ExtraPort,
    pub metrics: ExtraPort,
    pub dns: Dns,
    pub node_pools: Option<Vec<At<Pool>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Kubernetes {
    pub kubeconfig_paths: Vec<At<PathBuf>>,
    pub contexts: Vec<At<String>>,
}

#[derive(Default, Deserialize)]
pub struct Admin {
    pub address: Option<At<Parsed<Bind>>>,
}

#[derive(Default, Deserialize)]
pub struct ExtraPort {
    pub port: Option<At<Parsed<Port>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Dns {
    pub servers: Vec<Parsed<DnsServer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    pub name: Parsed<PoolName>,
    pub cluster: Option<At<Cluster>>,
    #[serde(default)]
    pub node_selectors: Vec<Selector>,
    #[serde(default)]
    pub backup_selectors: Vec<Selector>,
    pub address_type: Option<AddressType>,
    pub address_family: Option<AddressFamily>,
    #[serde(default)]
    pub addresses: Vec<At<FixedMember>>,
    #[serde(default)]
    pub tcp_ports: Vec<At<TcpPort>>,
    #[serde(default)]
    pub udp_ports: Vec<At<UdpPort>>,
    pub balance: Option<Balance>,
    pub connect_timeout: Option<Parsed<Span>>,
    pub connect_tries: Option<Parsed<Count>>,
    pub idle_timeout: Option<Parsed<Span>>,
    pub half_close_timeout: Option<Parsed<Span>>,
}

#[derive(Default, Deserialize)]
pub struct Cluster {
    pub context: Option<String>,
    pub kubeconfig: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    pub labels: Labels,
    pub fields: Vec<At<FieldMatch>>,
    pub roles: Vec<At<String>>,
    pub not_roles: Vec<At<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Labels {
    pub selector: Parsed<LabelText>,
    /// A label with nothing after its colon has the empty value, as it does in Kubernetes.
    pub match_labels: BTreeMap<String, At<Option<String>>>,
    pub match_expressions: Vec<At<LabelMatch>>,
}

#[derive(Deserialize)]
pub struct LabelMatch {
    pub key: String,
    pub operator: Operator,
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Deserialize)]
pub struct FieldMatch {
    pub key: Field,
    pub value: String,
    pub negate: Option<bool>,
}

#[derive(Deserialize)]
pub struct FixedMember {
    pub address: Parsed<HostPort>,
    pub weight: Option<Parsed<Weight>>,
    pub backup: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TcpPort {
    pub src: Parsed<PortRange>,
    pub dest: Option<Parsed<PortRange>>,
    pub address: Option<Parsed<ListenIp>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UdpPort {
    pub src: Parsed<PortRange>,
    pub dest: Option<Parsed<PortRange>>,
    pub address: Option<Parsed<ListenIp>>,
    pub idle_timeout: Option<Parsed<Span>>,
    pub responses: Option<u32>,
    pub per_datagram: Option<bool>,
    pub max_sessions: Option<Parsed<Count>>,
}
