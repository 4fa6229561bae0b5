//! The simulation must catch each fault planted in a copy of the sources.

use std::{
    fs,
    ops::Range,
    path::Path,
    process::{Command, Output},
};

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const SOURCES: [&str; 9] = [
    "Cargo.toml",
    "Cargo.lock",
    "abi",
    "cli",
    "device-model",
    "fuzz",
    "qemu-config",
    "sim",
    "tests",
];

struct Fault {
    name: &'static str,
    file: &'static str,
    text: &'static str,
    replacement: &'static str,
}

const FAULTS: [Fault; 12] = [
    Fault {
        name: "PSNs are compared without regard to the wrap",
        file: "device-model/hca/src/qp/responder.rs",
        text: "psn.is_before(responder.expected_psn)",
        replacement: "psn.0 < responder.expected_psn.0",
    },
    Fault {
        name: "a duplicate atomic is executed again",
        file: "device-model/hca/src/qp/responder.rs",
        text: "self.answer_again(headers);",
        replacement:
            "if let Operation::Atomic(AtomicEth { address, key, operation }) = headers.operation {
                let word = [Sge { address, length: 8, key }];
                let ranges = self.ranges(&word, Access::REMOTE_ATOMIC);
                self.units.memory.atomic(self.bus, ranges, operation).ok();
            }
            self.answer_again(headers);",
    },
    Fault {
        name: "a duplicate WRITE of one packet is executed again",
        file: "device-model/hca/src/qp/responder.rs",
        text: "self.answer_again(headers);",
        replacement:
            "if let Operation::Write { reth: Some(reth), last: true, .. } = headers.operation {
                let target = [Sge { address: reth.address, length: reth.length, key: reth.key }];
                let ranges = self.ranges(&target, Access::REMOTE_WRITE);
                self.units.memory.scatter(self.bus, ranges, 0, payload, true).ok();
            }
            self.answer_again(headers);",
    },
    Fault {
        name: "a retried READ is answered from its start",
        file: "device-model/hca/src/qp/responses.rs",
        text: "self.context.mtu().slice(fetch.length, fetch.next)",
        replacement: "(
                self.context.mtu().slice(fetch.length, fetch.next - fetch.start).0,
                self.context.mtu().slice(fetch.length, fetch.next).1,
            )",
    },
    Fault {
        name: "an ACK completes an unanswered READ",
        file: "device-model/hca/src/qp/completer.rs",
        text: "if header.opcode.is_rd_atomic() { break; }",
        replacement: "if header.opcode.is_atomic() { break; }",
    },
    Fault {
        name: "a NAK acknowledges the packet that it asks for",
        file: "device-model/hca/src/qp/completer.rs",
        text: "aeth.syndrome == Syndrome::Ack",
        replacement: "matches!(aeth.syndrome, Syndrome::Ack | Syndrome::Nak(Nak::SequenceError))",
    },
    Fault {
        name: "a retry ignores fences",
        file: "device-model/hca/src/qp/requester.rs",
        text: "header.flags.contains(SendFlags::FENCE)",
        replacement: "header.flags.contains(SendFlags::FENCE) && !self.context.flags.has(Flag::Resending)",
    },
    Fault {
        name: "progress stops the ACK timer",
        file: "device-model/hca/src/qp/completer.rs",
        text: "self.restart_ack_timer(); self.check_drained();",
        replacement: "self.units.timers.set(self.number.0, None); self.check_drained();",
    },
    Fault {
        name: "UC joins the packets on both sides of a gap",
        file: "device-model/hca/src/qp/unreliable.rs",
        text: "headers.bth.psn != self.context.responder.expected_psn || self.is_between_messages()",
        replacement: "self.is_between_messages()",
    },
    Fault {
        name: "a context that is read after it is changed is not written back",
        file: "device-model/hca/src/contexts.rs",
        text: ".map(|entry| &entry.context)",
        replacement: ".map(|entry| { entry.dirty = false; &entry.context })",
    },
    Fault {
        name: "the end of a pause gives the send queue no turn",
        file: "device-model/hca/src/qp/modify.rs",
        text: "self.request_turn(Turn::Prompt);",
        replacement: "self.request_turn(Turn::Acknowledge);",
    },
    Fault {
        name: "a late copy of a READ whose key is gone fails the responder",
        file: "device-model/hca/src/qp/responses.rs",
        text: "if is_repeat { Ok(()) }",
        replacement: "if is_repeat && false { Ok(()) }",
    },
];

impl Fault {
    /// Where its text is in `source`, whatever the white space. It must be there exactly once.
    fn place_in(&self, source: &str) -> Range<usize> {
        let visible = |text: &str| -> (Vec<usize>, Vec<u8>) {
            text.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace()).unzip()
        };
        let ((offsets, source), (_, text)) = (visible(source), visible(self.text));
        let starts: Vec<_> =
            (0..source.len()).filter(|&at| source[at..].starts_with(&text)).collect();
        assert_eq!(starts.len(), 1, "the places in {} for \"{}\"", self.file, self.name);
        offsets[starts[0]]..offsets[starts[0] + text.len() - 1] + 1
    }
}

#[test]
fn each_fault_has_exactly_one_place() {
    for fault in &FAULTS {
        let source = fs::read_to_string(Path::new(WORKSPACE).join(fault.file)).unwrap();
        assert_ne!(&source[fault.place_in(&source)], fault.replacement);
    }
}

#[test]
#[ignore = "builds the device once for each fault"]
fn the_quick_simulation_catches_each_fault() {
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("planted");
    fs::create_dir_all(&copy).unwrap();
    for name in SOURCES {
        replace_with_copy(&Path::new(WORKSPACE).join(name), &copy.join(name));
    }
    build(&copy);
    assert_eq!(failure(&copy, None), None, "it fails with no fault planted");

    let mut missed = Vec::new();
    for fault in &FAULTS {
        let file = copy.join(fault.file);
        let sound = fs::read_to_string(&file).unwrap();
        let mut faulty = sound.clone();
        faulty.replace_range(fault.place_in(&sound), fault.replacement);
        fs::write(&file, faulty).unwrap();
        build(&copy);
        match failure(&copy, None) {
            Some((seed, _)) => {
                let (again, complaint) = failure(&copy, Some(seed)).expect("the replay passes");
                assert_eq!(again, seed);
                println!("seed {seed} catches \"{}\": {complaint}", fault.name);
            }
            None => missed.push(fault.name),
        }
        fs::write(&file, sound).unwrap();
    }
    assert!(missed.is_empty(), "not caught: {missed:#?}");
}

/// The files are written anew, so that Cargo keeps nothing that it built from a fault.
fn replace_with_copy(from: &Path, to: &Path) {
    if from.is_file() {
        return fs::write(to, fs::read(from).unwrap()).unwrap();
    }
    if to.exists() {
        fs::remove_dir_all(to).unwrap();
    }
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap() {
        let name = entry.unwrap().file_name();
        replace_with_copy(&from.join(&name), &to.join(name));
    }
}

fn simulation(copy: &Path) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(copy).env_remove("SEED").env_remove("SEEDS");
    cargo.args(["test", "--frozen", "--target-dir=target", "-p=vhca-tests", "--test=simulation"]);
    cargo
}

fn build(copy: &Path) {
    let output = simulation(copy).arg("--no-run").output().unwrap();
    assert!(output.status.success(), "the build failed:\n{}", printed(&output));
}

/// Runs the quick share, or else one seed. Returns the seed to replay and the first complaint.
fn failure(copy: &Path, seed: Option<u64>) -> Option<(u64, String)> {
    let mut command = simulation(copy);
    command.arg("random_work").envs(seed.map(|seed| ("SEED", seed.to_string())));
    let output = command.output().unwrap();
    let text = printed(&output);
    let named = text.split_whitespace().find_map(|word| word.strip_prefix("SEED=")?.parse().ok());
    assert_eq!(named.is_none(), output.status.success(), "{text}");
    let complaint = text.lines().skip_while(|line| !line.contains("panicked at")).nth(1);
    named.map(|seed| (seed, complaint.unwrap_or_default().into()))
}

fn printed(output: &Output) -> String {
    [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat()
}
