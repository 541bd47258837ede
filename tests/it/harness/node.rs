//! Node objects, as a kubelet would have registered them.

use serde_json::{Value, json};

pub struct Node(pub(super) Value);

impl Node {
    /// A ready node with one internal address.
    pub fn new(name: &str, internal_ip: &str) -> Self {
        let node = Self(json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name } },
            "status": { "addresses": [], "conditions": [{ "type": "Ready", "status": "True" }] },
        }));
        node.address("InternalIP", internal_ip)
    }

    pub fn address(mut self, kind: &str, address: &str) -> Self {
        let addresses = self.0["status"]["addresses"].as_array_mut().unwrap();
        addresses.push(json!({ "type": kind, "address": address }));
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = json!(value);
        self
    }

    pub fn role(self, role: &str, value: &str) -> Self {
        self.label(&format!("node-role.kubernetes.io/{role}"), value)
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = json!(value);
        self
    }
}
