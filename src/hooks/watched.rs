//! A bounded summary of the nodes, services and pods that triggers last saw.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Of each kind.
const MAX_OBJECTS: usize = 100;

#[derive(Clone, Deserialize, Serialize)]
pub struct Watched {
    pub kind: String,
    pub total: usize,
    pub unready: usize,
    /// As expressions see them, but with `pods` as a count. The unready come first.
    pub objects: Vec<Value>,
}

pub fn summarize(variables: &Value) -> Vec<Watched> {
    let of_kind = |kind: &str| {
        let all = variables[kind].as_array().filter(|all| !all.is_empty())?;
        let (ready, unready): (Vec<&Value>, Vec<&Value>) = all.iter().partition(|it| is_ready(it));
        let objects = unready.iter().chain(&ready).take(MAX_OBJECTS).map(|it| brief(it)).collect();
        Some(Watched { kind: kind.into(), total: all.len(), unready: unready.len(), objects })
    };
    ["nodes", "services", "pods"].into_iter().filter_map(of_kind).collect()
}

/// A service has no readiness of its own, so it has that of its best pod.
fn is_ready(object: &Value) -> bool {
    match (object["ready"].as_bool(), object["pods"].as_array()) {
        (Some(ready), _) => ready || object["phase"] == "Succeeded",
        (None, pods) => pods.is_none_or(|pods| pods.is_empty() || pods.iter().any(is_ready)),
    }
}

fn brief(object: &Value) -> Value {
    let fields = object.as_object().into_iter().flatten().map(|(name, value)| match value {
        Value::Array(pods) if name == "pods" => (name.clone(), pods.len().into()),
        _ => (name.clone(), value.clone()),
    });
    Value::Object(fields.chain([("ready".into(), is_ready(object).into())]).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_unready_survive_the_cut() {
        let node = |number| json!({ "name": number, "ready": number != 4321, "pods": [{}, {}] });
        let nodes: Value = (0..5000).map(node).collect();
        let [seen] = &summarize(&json!({ "nodes": nodes, "pods": [] }))[..] else { panic!() };
        assert_eq!((seen.total, seen.unready, seen.objects.len()), (5000, 1, MAX_OBJECTS));
        assert_eq!(seen.objects[0], json!({ "name": 4321, "ready": false, "pods": 2 }));
    }
}
