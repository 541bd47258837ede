//! `GET /getport`, from two instances that share a real API server.

use std::collections::BTreeSet;
use std::sync::Barrier;
use std::thread;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Doorman, Object, Setup, eventually, http, isolate};

const OPEN: &str = "127.0.0.1:9191";
const GUARDED: &str = "127.0.0.1:9192";
const TOKEN: &str = "Authorization: Bearer sesame";

fn get(instance: &str, query: &str) -> (u16, Value) {
    let response = http::get_with(instance, &format!("/getport{query}"), &[TOKEN]);
    (response.status, serde_json::from_str(&response.body).expect(&response.body))
}

#[track_caller]
fn assert_fails((status, body): (u16, Value), expected: u16) {
    assert_eq!(status, expected, "{body}");
    assert!(body["error"].as_str().is_some_and(|reason| !reason.is_empty()), "{body}");
}

/// A Service to which some other load balancer has given `address`.
fn implemented(api: &Api, service: Object, address: &str) {
    let service = api.create(service.spec(json!({ "loadBalancerClass": "example.com/other" })));
    api.patch_status(&service, json!({ "loadBalancer": { "ingress": [{ "ip": address }] } }));
}

fn controller(name: &str) -> Object {
    Object::service(name).within("ingress").label("appingress", "ingress")
}

/// The first answer about `address` from an instance that has seen its controller.
fn first_answer(instance: &str, address: &str) -> (u16, Value) {
    let mut answer = (0, Value::Null);
    eventually("the controller is seen", || {
        answer = get(instance, &format!("?lbip={address}"));
        answer.0 != 404
    });
    answer
}

#[test]
fn no_two_callers_get_the_same_port() {
    isolate();
    let mut cluster = Cluster::start().with_services_rbac();
    let api = cluster.api();
    api.create(Object::namespace("ingress"));
    let open = Setup::new().cluster(&cluster).config("portService: {namespace: ingress}").start();
    let _guarded = Setup::new()
        .cluster(&cluster)
        .config(&format!(
            "portService: {{address: '{GUARDED}', namespace: ingress, token: sesame}}"
        ))
        .flag("--admin", "127.0.0.1:9193")
        .start();

    only_labelled_services_of_the_namespace_are_controllers(&api);
    the_first_port_that_nothing_on_the_address_uses_is_given(&api);
    bad_requests_are_told_why();
    concurrent_callers_of_two_instances_get_different_ports();
    any_controller_may_be_picked(&api);
    let _open = reservations_outlast_a_restart_and_can_fill_the_range(open);

    cluster.stop();
    assert_fails(get(GUARDED, ""), 503);
}

fn only_labelled_services_of_the_namespace_are_controllers(api: &Api) {
    implemented(api, Object::service("unlabelled").within("ingress").tcp(81), "192.0.2.8");
    implemented(api, controller("elsewhere").within("default").tcp(82), "192.0.2.9");
    api.create(controller("pending").tcp(83));
    for instance in [OPEN, GUARDED] {
        eventually("it has listed the Services", || get(instance, "").0 != 503);
        assert_fails(get(instance, ""), 404);
    }
}

fn the_first_port_that_nothing_on_the_address_uses_is_given(api: &Api) {
    implemented(api, Object::service("neighbour").port("UDP", 20001), "192.0.2.1");
    implemented(api, Object::service("stranger").tcp(20002), "192.0.2.7");
    implemented(api, controller("main").label("release", "myapp").tcp(20000), "192.0.2.1");

    for (instance, port) in [(OPEN, 20002), (GUARDED, 20003)] {
        let expected = json!({ "public_ip": "192.0.2.1", "port": port, "release": "myapp" });
        assert_eq!(first_answer(instance, "192.0.2.1"), (200, expected));
    }
}

fn bad_requests_are_told_why() {
    assert_fails(get(OPEN, "?lbip=nonsense"), 400);
    for unknown in ["192.0.2.8", "192.0.2.9", "192.0.2.99"] {
        assert_fails(get(OPEN, &format!("?lbip={unknown}")), 404);
    }
    for headers in [&[][..], &["Authorization: Bearer sesam"]] {
        let response = http::get_with(GUARDED, "/getport", headers);
        assert_fails((response.status, serde_json::from_str(&response.body).unwrap()), 401);
    }
    assert_eq!(http::get("127.0.0.1:9190", "/getport").status, 404);
}

fn concurrent_callers_of_two_instances_get_different_ports() {
    let together = Barrier::new(200);
    let call = |instance| {
        together.wait();
        let (status, body) = get(instance, "");
        assert_eq!(status, 200, "{body}");
        body["port"].as_u64().unwrap()
    };
    let ports: BTreeSet<_> = thread::scope(|scope| {
        let instances = [OPEN, GUARDED].repeat(100).into_iter();
        let callers: Vec<_> = instances.map(|it| scope.spawn(move || call(it))).collect();
        callers.into_iter().map(|caller| caller.join().unwrap()).collect()
    });
    assert_eq!(ports, (20004..20204).collect());
}

fn any_controller_may_be_picked(api: &Api) {
    implemented(api, controller("spare").tcp(80), "192.0.2.2");
    let expected = json!({ "public_ip": "192.0.2.2", "port": 20000 });
    assert_eq!(first_answer(OPEN, "192.0.2.2"), (200, expected));

    for address in ["192.0.2.1", "192.0.2.2"] {
        eventually("it is picked", || get(OPEN, "").1["public_ip"] == address);
    }
}

fn reservations_outlast_a_restart_and_can_fill_the_range(open: Doorman) -> Doorman {
    open.write_config("portService: {namespace: ingress, range: 20000-20100}");
    let open = open.kill().start();
    eventually("it has listed the Services", || get(OPEN, "?lbip=192.0.2.1").0 != 503);
    assert_fails(get(OPEN, "?lbip=192.0.2.1"), 409);
    open
}
