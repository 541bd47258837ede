use super::*;

fn plan(text: &str) -> Plan {
    parse(&Source::new("test.yaml", text)).unwrap()
}

fn problem(text: &str) -> String {
    let parsed = parse(&Source::new("test.yaml", text));
    parsed.and_then(|plan| plan.validate()).unwrap_err().to_string()
}

#[test]
fn a_file_without_pools_gets_the_default_ones() {
    for text in ["", "# nothing\n", "---\n", "kubernetes: []\n"] {
        assert_eq!(plan(text), parse(&defaults()).unwrap(), "{text:?}");
    }
    assert_eq!(plan("").listeners.len(), 3);
    assert!(plan("nodePools: []").listeners.is_empty());
}

#[test]
fn short_and_careless_forms_mean_the_same_as_full_ones() {
    let full = "
nodePools:
- name: web
  nodeSelectors: [{labels: {matchLabels: {tier: '1.10'}}}]
  addresses: [{address: a.example, backup: true}]
  tcpPorts: [{src: 80, dest: 80}]
  balance: roundRobin";
    let short = "
NodePools:
  <<: {name: other, balance: ROUND_ROBIN}
  name: web
  nodeSelectors: tier=1.10
  addresses: {address: A.example, backup: Yes}
  tcpPorts: '80'
---
";
    assert_eq!(plan(short), plan(full));
    assert_eq!(plan(&full.replace("'1.10'", "1.10")), plan(full));
}

#[test]
fn a_problem_shows_its_line_and_a_hint() {
    assert_eq!(
        problem("nodePools:\r\n- name: wéb\r\n  tcpPort: [80]\r\n"),
        "error: unknown key `tcpPort`\n --> test.yaml:3:3\n 3 |   tcpPort: [80]\n   |   ^\n\
         hint: did you mean `tcpPorts`?"
    );
}

#[test]
fn what_is_ambiguous_is_refused_at_its_line() {
    for (setting, message) in [
        ("idleTimeout: 30", "with a unit"),
        ("Name: again", "given twice"),
        ("udpPorts: [{src: 1-3, dest: 1-2}]", "differ in length"),
        ("udpPorts: [53, {src: 50-60, address: '::1'}]", "clashes"),
        ("nodeSelectors: [~]", "found nothing"),
        ("nodeSelectors: [{labels: }]", "found nothing"),
        ("nodeSelectors: [{roles: []}]", "role names"),
        ("udpPorts: [{src: 53, allow: []}]", "everyone or no one"),
        ("balance:\u{a0}roundRobin", "non-breaking space"),
        (&format!("balance: {}", "[".repeat(100_000)), "too deeply"),
        ("nodeSelectors: [{labels: !gpu }]", "quote text"),
        (
            "nodeSelectors: [{labels: {matchExpressions: [{key: a, operator: In}]}}]",
            "needs `values`",
        ),
    ] {
        let text =
            format!("nodePools:\n- name: a\n  addresses: [b]\n  tcpPorts: [80]\n  {setting}\n");
        let problem = problem(&text);
        assert!(problem.contains(message) && problem.contains("test.yaml:5:"), "{problem}");
    }
}
