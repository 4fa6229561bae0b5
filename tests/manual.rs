//! The hardware manual's tables are made from `abi/`. To rewrite them after a change there:
//! `UPDATE_MANUAL=1 cargo test --test manual`.

use std::{env, fmt::LowerHex, fs};

use vhca_abi::{
    annotation::*, command::*, cqe::*, doorbell::*, event::*, memory::*, pci::*, qp::*, srq::*,
    tags::*, user::*, wqe::*,
};

const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../Documentation/hardware.md");
const START: &str = "<!-- table: ";
const END: &str = "<!-- end -->";

fn fields(name: &str, fields: &[(&str, usize, usize, &str)]) -> String {
    let rows = fields
        .iter()
        .map(|(field, offset, size, doc)| format!("| `{field}` | {offset} | {size} |{doc} |\n"));
    format!(
        "| `{name}` | offset | bytes | meaning |\n|---|---|---|---|\n{}",
        rows.collect::<String>()
    )
}

fn codes<T: LowerHex>(name: &str, codes: &[(&str, T, &str)]) -> String {
    let rows = codes.iter().map(|(code, value, doc)| format!("| `{code}` | {value:#x} |{doc} |\n"));
    format!("| `{name}` | value | meaning |\n|---|---|---|\n{}", rows.collect::<String>())
}

macro_rules! tables {
    (layouts: $($layout:ident)+; codes: $($code:ident)+) => {
        vec![
            $((stringify!($layout), fields(stringify!($layout), $layout::FIELDS)),)+
            $((stringify!($code), codes(stringify!($code), $code::CODES)),)+
        ]
    };
}

#[test]
fn the_manuals_tables_are_those_of_the_abi() {
    let mut tables = tables! {
        layouts: CommandHeader QueryDevice DeviceInfo TableInfo QueryPort PortInfo LendChunk ReclaimChunk CreateEq
            OpenPage ClosePage CreateKey DestroyKey CreateCq DestroyCq CreateQp ModifyQp QueryQp DestroyQp
            Translation Event Cqe QpShape QpAttributes Path SendHeader AtomicOperands Sge
            ModifyPort ProcessMad QueryCounters DeviceCounters Attach Detach Registration
            QueryClock Clock ReplaceKey CreateWindow Binding ResizeCq ModerateCq
            CreateSrq ModifySrq QuerySrq SrqInfo DestroySrq SrqShape SrqHeader
            SetGid SetNetdev AhResponse DeviceResponse CqRequest CqResizeRequest CqResponse QpRequest SrqRequest
            SrqResponse FlushScope TakeFault PageFault ResolveFault InvalidatePages ClearMemory TagShape
            TagOperation TagRecord Annotation Identity QueryQueueCounters QueueCounters
            Endpoint ReadDepths Offer Listen Listening Unlisten Connect Connecting Accept Accepted Reject
            TakeCmEvent CmEvent;
        codes: Register DeviceState FaultCode Opcode Status ContextKind PortState Access EventKind CqeOpcode
            CqeStatus CqeFlags QpState QpMask Transport SendOpcode SendFlags DoorbellKind PageState UserPage
            WindowType SrqMask Features Migration LinkLayer PageRights TagOpcode TagFlags
            Diagnostics AnnotationKind ObjectKind Behaviour RoceVersions CmEventKind
    };
    let manual = fs::read_to_string(MANUAL).unwrap();
    let mut parts = manual.split(START);
    let mut expected = parts.next().unwrap().to_owned();
    for part in parts {
        let (names, rest) = part.split_once(" -->").unwrap();
        expected += &format!("{START}{names} -->\n");
        for name in names.split(' ') {
            let place = tables.iter().position(|table| table.0 == name);
            expected += &format!(
                "\n{}",
                tables.remove(place.unwrap_or_else(|| panic!("no table {name}"))).1
            );
        }
        expected += &format!("\n{END}{}", rest.split_once(END).unwrap().1);
    }
    let missing: Vec<_> = tables.iter().map(|table| table.0).collect();
    assert!(missing.is_empty(), "the manual has no place for {missing:?}");
    if env::var_os("UPDATE_MANUAL").is_some() {
        fs::write(MANUAL, expected).unwrap();
    } else {
        assert!(
            manual == expected,
            "the manual is out of date; run this test with UPDATE_MANUAL=1"
        );
    }
}
