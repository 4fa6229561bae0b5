//! Imports run one way: no circle of them passes through a folder and anything beside that folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{Item, UseTree};

const TOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// The root file of each crate that is checked.
const CRATES: [&str; 10] = [
    "device-model/hca/src/lib.rs",
    "device-model/diagnosis/src/lib.rs",
    "device-model/fabric/src/lib.rs",
    "driver/vhca_main.rs",
    "driver/rdma/lib.rs",
    "abi/src/lib.rs",
    "userspace-lib/src/lib.rs",
    "sim/src/lib.rs",
    "timing/src/lib.rs",
    "cli/src/main.rs",
];

/// A module, by the names from its crate's root.
type Module = Vec<String>;

#[derive(Default)]
struct Crate {
    /// Every path that each module imports, from the crate's root.
    imports: BTreeMap<Module, Vec<Module>>,
    /// What the root exports or imports, by the name under which other modules find it there.
    in_root: BTreeMap<String, Module>,
}

fn flatten(tree: &UseTree, mut prefix: Module, paths: &mut Vec<Module>) {
    match tree {
        UseTree::Path(path) => {
            prefix.push(path.ident.to_string());
            flatten(&path.tree, prefix, paths);
        }
        UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
            prefix.push(ident.to_string());
            paths.push(prefix);
        }
        UseTree::Glob(_) => paths.push(prefix),
        UseTree::Group(group) => {
            group.items.iter().for_each(|item| flatten(item, prefix.clone(), paths));
        }
    }
}

/// Returns `path` from the crate's root, unless it leads into another crate.
fn resolve(from: &Module, path: &[String]) -> Option<Module> {
    match path[0].as_str() {
        "crate" => Some(path[1..].to_vec()),
        "self" => Some([from, &path[1..]].concat()),
        "super" => {
            let ups = path.iter().take_while(|name| *name == "super").count();
            Some([&from[..from.len() - ups], &path[ups..]].concat())
        }
        _ => None,
    }
}

impl Crate {
    fn read(&mut self, module: Module, file: &Path, folder: PathBuf) {
        self.imports.entry(module.clone()).or_default();
        for item in syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap().items {
            match item {
                Item::Use(import) => {
                    let mut paths = Vec::new();
                    flatten(&import.tree, Vec::new(), &mut paths);
                    for path in paths.iter().filter_map(|path| resolve(&module, path)) {
                        if module.is_empty() {
                            self.in_root.insert(path[path.len() - 1].clone(), path.clone());
                        }
                        self.imports.get_mut(&module).unwrap().push(path);
                    }
                }
                Item::Mod(child) if child.content.is_none() => {
                    let name = child.ident.to_string();
                    let files =
                        [folder.join(format!("{name}.rs")), folder.join(&name).join("mod.rs")];
                    // A module with a `#[path]` is another folder's, and is checked there.
                    if let Some(file) = files.iter().find(|file| file.exists()) {
                        self.read(
                            [&module[..], std::slice::from_ref(&name)].concat(),
                            file,
                            folder.join(name),
                        );
                    }
                }
                _ => {}
            }
        }
    }

    fn is_folder(&self, module: &Module) -> bool {
        self.imports.keys().any(|other| other.len() > module.len() && other.starts_with(module))
    }

    /// Returns each import as an edge between the two siblings under which its ends lie.
    fn edges(&self) -> BTreeSet<(Module, Module)> {
        let mut edges = BTreeSet::new();
        for (from, paths) in &self.imports {
            for path in paths {
                let to = path.first().and_then(|name| self.in_root.get(name)).unwrap_or(path);
                let depth = from.iter().zip(to).take_while(|(a, b)| a == b).count() + 1;
                if depth <= from.len().min(to.len()) && self.imports.contains_key(&to[..depth]) {
                    edges.insert((from[..depth].to_vec(), to[..depth].to_vec()));
                }
            }
        }
        edges
    }

    /// Returns the edges that leave a folder and lead back into it.
    fn circles(&self) -> Vec<String> {
        let edges = self.edges();
        let leads_back = |(from, to): &&(Module, Module)| {
            let mut reached = BTreeSet::from([to]);
            for _ in 0..edges.len() {
                let next: Vec<_> = edges.iter().filter(|edge| reached.contains(&edge.0)).collect();
                reached.extend(next.into_iter().map(|edge| &edge.1));
            }
            self.is_folder(from) && reached.contains(from)
        };
        let name =
            |(from, to): &(Module, Module)| format!("{} -> {}", from.join("/"), to.join("/"));
        edges.iter().filter(leads_back).map(name).collect()
    }
}

fn read(root: &Path) -> Crate {
    let mut all = Crate::default();
    all.read(Vec::new(), root, root.parent().unwrap().into());
    all
}

#[test]
fn no_circle_of_imports_joins_two_folders() {
    let circles = CRATES.map(|root| {
        let all = read(&Path::new(TOP).join(root));
        assert!(!all.edges().is_empty(), "{root} has no imports");
        (root, all.circles())
    });
    assert!(circles.iter().all(|(_, edges)| edges.is_empty()), "{circles:#?}");
}

#[test]
fn a_circle_is_found_through_the_roots_exports_too() {
    let top = tempfile::tempdir().unwrap();
    fs::create_dir(top.path().join("low")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod high; mod low; pub use self::high::High;"),
        ("high.rs", "use crate::low::inner::Low;"),
        ("low/mod.rs", "mod inner;"),
        ("low/inner.rs", "use crate::{High};"),
    ] {
        fs::write(top.path().join(file), text).unwrap();
    }
    assert_eq!(read(&top.path().join("lib.rs")).circles(), ["low -> high"]);
}
