//! With no config file, the pools suit the way each Kubernetes distribution labels its nodes.

use crate::harness::{Cluster, Node, Setup, isolate};

const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// Node names are separated by spaces, in alphabetical order.
struct Layout {
    name: &'static str,
    nodes: Vec<Node>,
    control_plane: &'static str,
    workers: &'static str,
    worker_backups: &'static str,
}

fn layouts() -> Vec<Layout> {
    let mut last_octet = 0;
    let mut node = |name: &str, roles: &[&str], value: &str| {
        last_octet += 1;
        let node = Node::new(name, &format!("10.1.0.{last_octet}"));
        roles.iter().fold(node, |node, role| node.role(role, value))
    };
    vec![
        Layout {
            name: "kubeadm",
            nodes: vec![
                node("cp", &["control-plane"], "").label(EXCLUDE, ""),
                node("old-cp", &["master"], ""),
                node("w1", &[], ""),
                node("w2", &[], "").label(EXCLUDE, ""),
            ],
            control_plane: "cp old-cp",
            workers: "w1",
            worker_backups: "cp old-cp w2",
        },
        Layout {
            name: "k3s",
            nodes: vec![
                node("server", &["control-plane", "master", "etcd"], "true"),
                node("agent", &[], ""),
            ],
            control_plane: "server",
            workers: "agent",
            worker_backups: "server",
        },
        Layout {
            name: "RKE1",
            nodes: vec![
                node("all", &["controlplane", "etcd", "worker"], "true"),
                node("cp", &["controlplane"], "true"),
                node("etcd", &["etcd"], "true"),
                node("worker", &["worker"], "true"),
            ],
            control_plane: "all cp",
            workers: "all worker",
            worker_backups: "cp etcd",
        },
        Layout {
            name: "RKE2",
            nodes: vec![
                node("server", &["control-plane", "master"], "true"),
                node("etcd", &["etcd"], "true"),
                node("agent", &[], ""),
                node("worker", &["worker"], "true"),
            ],
            control_plane: "server",
            workers: "agent worker",
            worker_backups: "etcd server",
        },
        Layout {
            name: "Talos",
            nodes: vec![node("cp", &["control-plane"], "").label(EXCLUDE, ""), node("w", &[], "")],
            control_plane: "cp",
            workers: "w",
            worker_backups: "cp",
        },
        Layout {
            name: "OpenShift",
            nodes: vec![
                node("master", &["control-plane", "master"], ""),
                node("compact", &["control-plane", "master", "worker"], ""),
                node("infra", &["infra"], ""),
                node("worker", &["worker"], ""),
            ],
            control_plane: "compact master",
            workers: "compact infra worker",
            worker_backups: "master",
        },
        Layout {
            name: "one node",
            nodes: vec![node("only", &["control-plane"], "").label(EXCLUDE, "")],
            control_plane: "only",
            workers: "",
            worker_backups: "only",
        },
        Layout {
            name: "roles set to false",
            nodes: vec![
                node("cp", &["control-plane"], "yes").role("worker", "false"),
                node("w", &["control-plane", "etcd"], "false"),
            ],
            control_plane: "cp",
            workers: "w",
            worker_backups: "cp",
        },
    ]
}

#[test]
fn every_distribution_gets_the_right_default_pools() {
    isolate();
    let cluster = Cluster::start();
    let setup = Setup::new().cluster(&cluster);

    for Layout { name, nodes, control_plane, workers, worker_backups } in layouts() {
        cluster.add_nodes(nodes);

        let report = setup.check_live();

        assert_eq!(report.members("control-plane").join(" "), control_plane, "{name}");
        assert_eq!(report.backups("control-plane").join(" "), "", "{name}");
        assert_eq!(report.members("worker").join(" "), workers, "{name}");
        assert_eq!(report.backups("worker").join(" "), worker_backups, "{name}");
        cluster.delete_all_nodes();
    }
}
