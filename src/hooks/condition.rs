//! A trigger's `satisfied` expression, in CEL.

use std::sync::Arc;

use cel::{Context, ExecutionError, Program, Value};
use serde_json::{Value as Json, json};

use super::World;
use crate::plan::{Plan, Problem, Trigger};

/// The parser recurses, so its input is bounded.
const MAX_BYTES: usize = 4096;
const MAX_NESTING: usize = 16;

#[derive(Clone)]
pub struct Condition(Arc<Program>);

impl Condition {
    pub fn compile(trigger: &Trigger, plan: &Plan, example: &World) -> Result<Self, Problem> {
        let refuse = |why: String| {
            Problem::new(format!("in the trigger `{}`: {why}", trigger.name))
                .at(&trigger.place)
                .hint("`satisfied` is true or false in CEL, over pools, nodes, services and pods: `pools[\"web\"].healthy >= 2`")
        };
        if trigger.satisfied.len() > MAX_BYTES {
            return Err(refuse(format!("the expression is over {MAX_BYTES} bytes")));
        }
        if nesting(&trigger.satisfied) > MAX_NESTING {
            return Err(refuse(format!("its brackets nest over {MAX_NESTING} deep")));
        }
        let program = Program::compile(&trigger.satisfied);
        let program = program.map_err(|errors| {
            refuse(errors.errors.first().map(|error| error.msg.clone()).unwrap_or_default())
        })?;
        let condition = Self(Arc::new(program));

        let mut variables =
            json!({ "pools": example.pools, "nodes": [], "services": [], "pods": [] });
        variables["pools"]
            .as_object_mut()
            .into_iter()
            .flatten()
            .for_each(|(_, pool)| pool["connections"] = 1.into());
        // A label may be missing from the example, and the pools of Services come only later.
        let may_come = |key: &str| {
            trigger.satisfied.contains("labels") || (plan.services.is_some() && key.contains('/'))
        };
        match condition.execute(&variables) {
            Ok(Value::Bool(_)) => Ok(condition),
            Ok(other) => Err(refuse(format!("it comes to {other:?}, not to true or false"))),
            Err(ExecutionError::NoSuchKey(key)) if !may_come(&key) => {
                Err(refuse(format!("there is no pool or field `{key}`")))
            }
            Err(
                error @ (ExecutionError::UndeclaredReference(_)
                | ExecutionError::NoSuchOverload { .. }),
            ) => Err(refuse(error.to_string())),
            Err(_) => Ok(condition),
        }
    }

    pub fn has_variable(&self, variable: &str) -> bool {
        self.0.references().has_variable(variable)
    }

    pub fn is_satisfied(&self, variables: &Json) -> Result<bool, String> {
        match self.execute(variables).map_err(|error| error.to_string())? {
            Value::Bool(satisfied) => Ok(satisfied),
            _ => Err("the expression is neither true nor false".into()),
        }
    }

    fn execute(&self, variables: &Json) -> Result<Value, ExecutionError> {
        let (mut context, references) = (Context::default(), self.0.references());
        for (name, value) in variables
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| references.has_variable(name))
        {
            context.add_variable_from_value(name, convert(value));
        }
        self.0.execute(&context)
    }
}

fn nesting(expression: &str) -> usize {
    let (mut depth, mut deepest) = (0_usize, 0);
    for byte in expression.bytes() {
        match byte {
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = depth.max(deepest);
    }
    deepest
}

/// Whole numbers become CEL's `int`, since a `uint` cannot be added to a literal.
fn convert(json: &Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(value) => Value::Bool(*value),
        Json::Number(number) => Value::Int(number.as_i64().unwrap_or_default()),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(convert).collect::<Vec<_>>().into(),
        Json::Object(fields) => fields
            .iter()
            .map(|(key, value)| (key.clone(), convert(value)))
            .collect::<std::collections::HashMap<_, _>>()
            .into(),
    }
}
