//! The top-level modules of `src/` depend on each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The code under `path`, without its comments and tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") || path.to_str().unwrap().ends_with("tests.rs") {
        return String::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    before_tests.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut imports: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let (name, code) = (path.file_stem().unwrap().to_str().unwrap(), code(&path));
        assert!(
            !code.contains("use crate::{"),
            "{name}: import one top-level module to a line, so that this test sees it"
        );
        let used = code
            .split("crate::")
            .skip(1)
            .filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next());
        imports.entry(name.into()).or_default().extend(used.filter(|other| *other != name).map(String::from));
    }
    assert!(imports["daemon"].contains("serve"), "the imports were not found");

    // Takes away the modules that need none of the others. Only a circle, and what depends on it, is left.
    while let Some(leaf) = imports.keys().find(|name| imports[*name].iter().all(|used| !imports.contains_key(used))) {
        imports.remove(&leaf.clone());
    }
    assert!(imports.is_empty(), "there is a circle among {imports:#?}");
}
