//! Reading the config file: what is accepted, and how mistakes are reported.

use std::fs;

use crate::harness::{Kubeconfig, Outcome, Setup, isolate, pool};

/// A setup with a kubeconfig that has these contexts, none of which can be reached.
fn with_contexts(names: &[&str]) -> Setup {
    let context = |name: &&str| Kubeconfig::new("127.0.0.1:16443").context(name);
    let contexts: Vec<_> = names.iter().map(context).collect();
    let setup = Setup::new();
    let path = setup.home.write("kubeconfig", Kubeconfig::merged(&contexts));
    setup.env("KUBECONFIG", &path)
}

fn check(config: impl AsRef<[u8]>) -> Outcome {
    with_contexts(&["prod"]).config_bytes(config).run(&["check"])
}

/// Asserts that both `check` and `run` refuse `config` with `phrases` and a hint, and that they
/// show the line marked `# here`.
#[track_caller]
fn assert_refused(config: &str, phrases: &[&str]) {
    let setup = with_contexts(&["prod"]).config(config);
    let path = setup.home.path("doorman.yaml");
    let text = fs::read_to_string(&path).unwrap();
    let (line, number) = text.lines().zip(1..).find(|(line, _)| line.ends_with("# here")).unwrap();

    for subcommand in ["check", "run"] {
        let outcome = setup.run(&[subcommand]);
        outcome.fails_with(&[&format!("--> {path}:{number}:"), line.trim(), "hint: "]);
        // The quoted line would contain most phrases by itself.
        let explanation = outcome.stderr.replace(line.trim(), "");
        for phrase in phrases {
            assert!(explanation.contains(phrase), "no {phrase:?} in:\n{}", outcome.stderr);
        }
    }
}

#[test]
fn every_example_passes_check() {
    isolate();
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap();
    let examples: Vec<_> = folder
        .map(|entry| entry.unwrap().path().display().to_string())
        .filter(|path| path.ends_with(".yaml") && !path.contains("/config/rbac"))
        .collect();
    assert!(!examples.is_empty());

    for example in examples {
        let setup = with_contexts(&["prod", "prod-spare", "staging"]).flag("--config", &example);
        let outcome = setup.run(&["check"]);
        assert_eq!(outcome.code, Some(0), "{example}:\n{}", outcome.stderr);
    }
}

#[test]
fn an_unknown_key_suggests_the_nearest_one() {
    isolate();
    assert_refused(&pool("addresses: [10.0.0.1]\ntcpPort: [80] # here"), &["tcpPorts"]);
    assert_refused("nodePool: [] # here", &["nodePools"]);
}

#[test]
fn a_bad_value_is_shown_where_it_stands() {
    isolate();
    for (keys, phrase) in [
        ("tcpPorts: [70000] # here", "65535"),
        ("tcpPorts: [0] # here", "65535"),
        ("tcpPorts: [{src: 90-80}] # here", "range"),
        ("tcpPorts: [{src: 80, address: nowhere}] # here", "address"),
        ("tcpPorts: [80]\nbalance: roundRobbin # here", "roundRobin"),
        ("tcpPorts: [80]\nconnectTimeout: soon # here", "500ms"),
    ] {
        assert_refused(&pool(&format!("addresses: [10.0.0.1]\n{keys}")), &[phrase]);
    }
}

#[test]
fn broken_yaml_is_shown_where_it_breaks() {
    isolate();
    assert_refused(&pool("addresses: [10.0.0.1]\ntcpPorts: [80]]  # here"), &[]);
}

#[test]
fn a_key_given_twice_is_refused() {
    isolate();
    assert_refused(
        &pool("addresses: [10.0.0.1]\ntcpPorts: [80]\ntcpPorts: [81] # here"),
        &["tcpPorts"],
    );
}

#[test]
fn a_pool_needs_a_port_and_a_source_of_members() {
    isolate();
    assert_refused("nodePools:\n- {name: web, addresses: [10.0.0.1]} # here", &["tcpPorts"]);
    assert_refused("nodePools:\n- {name: web, tcpPorts: [80]} # here", &["nodeSelectors"]);
}

#[test]
fn clashing_ports_are_refused() {
    isolate();
    for (first, second) in [("443", "443"), ("{src: 400-500}", "443"), ("443", "{src: 440-450}")] {
        let config = format!(
            "
            nodePools:
            - {{name: one, addresses: [10.0.0.1], tcpPorts: [{first}]}}
            - {{name: two, addresses: [10.0.0.2], tcpPorts: [{second}]}} # here
            "
        );
        assert_refused(&config, &["clashes", "443"]);
    }
}

#[test]
fn a_port_that_clashes_with_the_admin_address_is_refused() {
    isolate();
    assert_refused(&pool("addresses: [10.0.0.1]\ntcpPorts: [9190] # here"), &["admin"]);
}

#[test]
fn two_pools_cannot_have_one_name() {
    isolate();
    assert_refused(
        "
        nodePools:
        - {name: web, addresses: [10.0.0.1], tcpPorts: [80]}
        - {name: web, addresses: [10.0.0.2], tcpPorts: [81]} # here
        ",
        &["web"],
    );
}

#[test]
fn a_bad_selector_is_refused() {
    isolate();
    for selector in [
        "labels: 'zone in (a,b'",
        "labels: {matchExpressions: [{key: zone, operator: Near, values: [a]}]}",
        "labels: {matchExpressions: [{key: zone, operator: In}]}",
        "fields: {key: spec.nonsense, value: x}",
    ] {
        assert_refused(&pool(&format!("tcpPorts: [80]\nnodeSelectors:\n- {selector} # here")), &[]);
    }
}

#[test]
fn a_missing_context_is_refused_with_those_that_exist() {
    isolate();
    let keys = "tcpPorts: [80]\nnodeSelectors: [{}]\ncluster: {context: staging} # here";
    assert_refused(&pool(keys), &["staging", "prod"]);
    assert_refused("kubernetes:\n  contexts: [staging] # here", &["staging", "prod"]);
    with_contexts(&["prod"]).flag("--context", "staging").run(&["check"]).fails_with(&["staging"]);
}

#[test]
fn a_missing_file_is_named() {
    isolate();
    Setup::new().flag("--config", "absent.yaml").run(&["check"]).fails_with(&["absent.yaml"]);
}

#[test]
fn a_file_over_16_mib_is_refused() {
    isolate();
    let padding = "# padding\n".repeat((16 << 20) / 10 + 1);
    check(pool("addresses: [10.0.0.1]\ntcpPorts: [80]") + &padding).fails_with(&["16 MiB"]);
    Setup::new().flag("--config", "/dev/zero").run(&["check"]).fails_with(&["16 MiB"]);
}

#[test]
fn an_alias_bomb_is_refused() {
    isolate();
    // Only known keys are used, so that the size is the only thing wrong: a billion values.
    // They are quoted, or most of the time would go to trying each as a number.
    let thousand = |item: &str| vec![item; 1000].join(", ");
    let expression = format!("&e {{key: zone, operator: In, values: [{}]}}", thousand("'a'"));
    let selector =
        format!("&s {{labels: {{matchExpressions: [{expression}, {}]}}}}", thousand("*e"));
    let config = pool(&format!("tcpPorts: [80]\nnodeSelectors: [{selector}, {}]", thousand("*s")));

    // The cap turns a bomb that does go off into a failed test, not a machine out of memory.
    let setup = with_contexts(&["prod"]).config(&config).under(&["prlimit", "--data=1000000000"]);
    setup.run(&["check"]).fails_with(&["alias"]);
}

#[test]
fn one_config_means_the_same_however_it_is_spelled() {
    isolate();
    let plain = pool(
        "
        addresses: [{address: 10.0.0.1, weight: 2}]
        balance: roundRobin
        tcpPorts: [{src: 80, dest: 8080}]
        udpPorts: [{src: 80, dest: 8080}]
        ",
    );
    let ports = "[{src: 80, dest: 8080}]";
    let expected = check(&plain).success();

    for (spelling, text) in [
        ("a byte order mark", format!("\u{feff}{plain}")),
        ("CRLF", plain.replace('\n', "\r\n")),
        ("a document marker", format!("---\n{plain}")),
        ("lower case", plain.to_lowercase()),
        ("upper case", plain.to_uppercase().replace("WEB", "web")),
        ("quoted numbers", plain.replace(": 80,", ": '80',").replace(": 2}", ": \"2\"}")),
        ("an alias", plain.replacen(ports, "&p [{dest: 8080, src: 80}]", 1).replace(ports, "*p")),
    ] {
        // Each run has a folder of its own, which the output may name.
        let plan = |text: &str| -> Vec<String> {
            text.lines().filter(|line| !line.contains("doorman-test-")).map(str::to_owned).collect()
        };
        assert_eq!(plan(&check(text).success()), plan(&expected), "with {spelling}");
    }
}

#[test]
fn check_says_that_an_empty_file_means_the_defaults() {
    isolate();
    for blank in ["", "\u{feff}\r\n", "---\n# nodePools: []\n"] {
        let outcome = check(blank);
        assert!(outcome.stderr.contains("is empty, so the defaults apply"), "{outcome:?}");
        outcome.success();
    }
}
