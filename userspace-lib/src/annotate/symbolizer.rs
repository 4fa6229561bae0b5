//! Putting a stack into words.

use std::{
    collections::BTreeMap,
    env,
    sync::{Mutex, PoisonError},
};

use crate::sys::{
    dwarf::{DebugInfo, Libdw, Place},
    ffi::c,
    process::PerProcess,
    stack::on_large_stack,
    symbols::{address_in_executable, module_at, Module, ReturnAddresses},
};

static SYMBOLIZER: PerProcess<Mutex<Symbolizer>> = PerProcess::new();

struct Symbolizer {
    libdw: Option<&'static Libdw>,
    /// By the path and the base of the module.
    modules: BTreeMap<(String, usize), Option<DebugInfo>>,
}

/// The text of a `STACK` annotation, from the verb's caller up to `main`.
pub(super) fn describe(addresses: &ReturnAddresses) -> String {
    let Ok(symbolizer) = SYMBOLIZER.get(|| {
        let libdw = Libdw::load().map(|libdw| &*Box::leak(Box::new(libdw)));
        Ok(Mutex::new(Symbolizer { libdw, modules: BTreeMap::new() }))
    }) else {
        return String::new();
    };
    let mut symbolizer = symbolizer.lock().unwrap_or_else(PoisonError::into_inner);
    let [provider, libc, executable] =
        [describe as usize, c::dladdr as usize, address_in_executable()]
            .map(|address| module_at(address).map(|module| module.base));
    // The byte before a return address is part of the call.
    let calls = addresses.iter().map_while(|address| address.checked_sub(1));
    let calls = calls.filter_map(|address| Some((address, module_at(address)?)));
    let is_own = |(_, module): &(usize, Module)| Some(module.base) == provider;
    let mut text = String::new();
    // A sanitizer intercepts `backtrace`, and its frame then comes before the provider's.
    for (address, mut module) in calls.skip_while(|call| !is_own(call)).skip_while(is_own) {
        if let Some(path) = env::current_exe().ok().filter(|_| Some(module.base) == executable) {
            module.path = path.to_string_lossy().into();
        }
        // libc's frames say little, and its debug file takes a second to unpack.
        let places = (Some(module.base) != libc).then(|| symbolizer.places(&module, address));
        for Place { function, file, line } in places.flatten().unwrap_or(vec![Place::default()]) {
            let [function, file, line] =
                [function.or(module.function.clone()), file, line.map(|it| it.to_string())]
                    .map(Option::unwrap_or_default);
            text += &format!(
                "{function}\t{file}\t{line}\t{}\t{}\n",
                module.path,
                address - module.base
            );
            if function == "main" {
                return text;
            }
        }
    }
    text
}

impl Symbolizer {
    fn places(&mut self, Module { path, base, .. }: &Module, address: usize) -> Option<Vec<Place>> {
        let libdw = self.libdw?;
        let known = self.modules.entry((path.clone(), *base));
        on_large_stack(|| {
            let info = known.or_insert_with(|| DebugInfo::open(libdw, path, *base));
            Some(info.as_mut()?.places(address as u64))
        })?
    }
}
