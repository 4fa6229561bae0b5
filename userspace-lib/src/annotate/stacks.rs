//! Numbering a process's stacks, and putting each into words once.
//!
//! The standard library symbolizes. Stable Rust gives its frames only as text, which is read here.

use std::{
    backtrace::Backtrace,
    collections::BTreeMap,
    sync::{
        atomic::{AtomicU32, Ordering},
        Mutex, MutexGuard, PoisonError,
    },
    time::{Duration, Instant},
};

use crate::sys::symbols::{module_at, return_addresses, ReturnAddresses};

/// Further stacks get the number zero, which stands for none.
const MAX_STACKS: usize = 4096;
const MAX_FRAMES: usize = 24;

#[derive(Default)]
pub(super) struct Stacks {
    numbers: Mutex<BTreeMap<ReturnAddresses, u32>>,
    last_number: AtomicU32,
}

/// A stack that the device does not have yet.
pub(super) struct NewStack {
    pub(super) addresses: ReturnAddresses,
    /// The text of its `STACK` annotation.
    pub(super) text: String,
    pub(super) took: Duration,
}

#[derive(Default)]
struct Frame<'a> {
    address: usize,
    function: &'a str,
    file: &'a str,
    line: &'a str,
}

impl Stacks {
    /// The number of this thread's stack.
    pub(super) fn current(&self) -> (u32, Option<NewStack>) {
        let addresses = return_addresses();
        let numbers = self.numbers();
        match numbers.get(&addresses) {
            Some(&number) => return (number, None),
            None if numbers.len() >= MAX_STACKS => return (0, None),
            None => drop(numbers),
        }
        let start = Instant::now();
        let text = describe(&format!("{:#}", Backtrace::force_capture()));
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        (number, Some(NewStack { addresses, text, took: start.elapsed() }))
    }

    /// Lets all threads use a number, once the device has its stack.
    pub(super) fn remember(&self, addresses: ReturnAddresses, number: u32) {
        self.numbers().insert(addresses, number);
    }

    fn numbers(&self) -> MutexGuard<'_, BTreeMap<ReturnAddresses, u32>> {
        self.numbers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Turns a backtrace into an annotation's text, from the verb's caller up to `main`.
fn describe(backtrace: &str) -> String {
    let provider = module_at(describe as usize).map(|module| module.base);
    let frames =
        parse(backtrace).into_iter().filter_map(|frame| Some((module_at(frame.address)?, frame)));
    let mut text = String::new();
    for (module, frame) in
        frames.skip_while(|(module, _)| Some(module.base) == provider).take(MAX_FRAMES)
    {
        let Frame { address, function, file, line } = frame;
        let function = Some(function).filter(|it| !it.is_empty()).or(module.function.as_deref());
        let function = function.unwrap_or_default();
        text +=
            &format!("{function}\t{file}\t{line}\t{}\t{}\n", module.path, address - module.base);
        if function == "main" {
            break;
        }
    }
    text
}

/// Reads lines of the form `N: 0xADDRESS - FUNCTION`, each of which `at FILE:LINE[:COLUMN]` may follow.
fn parse(backtrace: &str) -> Vec<Frame<'_>> {
    let mut frames = Vec::<Frame<'_>>::new();
    for text in backtrace.lines().map(str::trim) {
        if let Some((place, frame)) = text.strip_prefix("at ").zip(frames.last_mut()) {
            let (rest, last) = place.rsplit_once(':').unwrap_or_default();
            let with_column = rest.rsplit_once(':').filter(|(_, line)| line.parse::<u32>().is_ok());
            (frame.file, frame.line) = with_column.unwrap_or((rest, last));
        } else if let Some((address, function)) = text.split_once(" - ") {
            let address =
                address.rsplit_once("0x").map(|(_, digits)| usize::from_str_radix(digits, 16));
            // The byte before a return address is part of the call.
            let address = address.and_then(Result::ok).unwrap_or_default().saturating_sub(1);
            let function = if function == "<unknown>" { "" } else { function };
            frames.push(Frame { address, function, ..Frame::default() });
        }
    }
    frames
}
