//! The source keeps to the order of modules that `docs/architecture.md` gives.

use std::fs;

use fancy_regex::Regex;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn imports_point_down_the_list_of_modules() {
    let doc = fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let table = doc.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows: Vec<_> = table.lines().filter_map(|row| row.split('|').nth(1)).collect();
    let rank = |module: &str| {
        let found = rows.iter().position(|row| row.contains(&format!("`{module}`")));
        found.unwrap_or_else(|| panic!("the list lacks `{module}`"))
    };
    let import = Regex::new(r"crate::(\w+|\{[^}]*\})").unwrap();

    for path in glob::glob(&format!("{ROOT}/src/**/*.rs")).unwrap().map(Result::unwrap) {
        let name = path.strip_prefix(format!("{ROOT}/src")).unwrap().to_str().unwrap();
        let module = name.split(['/', '.']).next().unwrap();
        let source = fs::read_to_string(&path).unwrap();
        for found in import.find_iter(&source).map(Result::unwrap) {
            let list = found.as_str()["crate::".len()..].trim_matches(['{', '}']);
            for used in list.split(", ").filter(|used| *used != module) {
                assert!(rank(used) > rank(module), "{name} imports `{used}`");
            }
        }
    }
}
