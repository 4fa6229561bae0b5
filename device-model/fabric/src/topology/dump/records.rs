//! Collecting a dump's records and links, as they are written.

use vhca_format::FileError;
use vhca_management::{Link, Model, NodeType, Speed, Width};

use super::syntax::{self, Line, Mention, Rate};

/// ibsim numbers the nodes that have no GUID from this, times the number of their type.
const IBSIM_GUIDS: u64 = 0x10_0000;

pub(super) struct Record<'a> {
    pub(super) line: usize,
    pub(super) header: Mention<'a>,
    pub(super) node_type: NodeType,
    pub(super) guid: u64,
    /// The line that gives the GUID, if one does.
    pub(super) guid_line: Option<usize>,
    pub(super) system_guid: Option<u64>,
    pub(super) model: Option<Model>,
}

/// A line about a port, which for a port with a link names both ends.
pub(super) struct Claim<'a> {
    pub(super) line: usize,
    pub(super) own: Mention<'a>,
    pub(super) far: Option<Mention<'a>>,
    pub(super) rate: Rate,
}

pub(super) struct Records<'a> {
    pub(super) records: Vec<Record<'a>>,
    pub(super) claims: Vec<Claim<'a>>,
    pub(super) origin: Option<u64>,
    /// What a link is if no line says.
    pub(super) usual_link: Link,
}

/// What the lines before a record have said.
#[derive(Default)]
struct Settings {
    vendor: Option<u32>,
    device: Option<u16>,
    system_guid: Option<u64>,
    port_guid: Option<u64>,
    guid_line: Option<usize>,
}

/// ibsim's counter of GUIDs for one type of node.
#[derive(Clone, Copy)]
struct Guids {
    base: u64,
    next: u64,
}

impl<'a> Records<'a> {
    pub(super) fn read(text: &'a str) -> Result<Self, FileError> {
        let usual_link = Link { width: Width::X4, speed: Speed::Sdr };
        let mut all = Self { records: Vec::new(), claims: Vec::new(), origin: None, usual_link };
        let mut guids =
            [1, 2, 3].map(|number| number * IBSIM_GUIDS).map(|base| Guids { base, next: base });
        let mut settings = Settings::default();
        for (line, written) in super::lines(text) {
            let wrong = |problem: &str| super::flaw(text, &[line], problem);
            match syntax::read(written).map_err(wrong)? {
                Line::Setting { key, value, is_relative, port_guid } => {
                    let node_type = match key {
                        "caguid" | "hcaguids" => NodeType::Hca,
                        "switchguid" => NodeType::Switch,
                        "rtguid" => NodeType::Router,
                        _ => {
                            all.set(&mut settings, key, value)
                                .ok_or_else(|| wrong("the number is out of range"))?;
                            continue;
                        }
                    };
                    let Guids { base, next } = &mut guids[node_type as usize - 1];
                    *next = if is_relative { base.wrapping_add(value) } else { value };
                    *base = if is_relative { *base } else { value };
                    settings.port_guid = port_guid;
                    settings.guid_line = Some(line);
                }
                Line::Header(header) => {
                    let node_type = header.node_type.unwrap_or_default();
                    let Settings { vendor, device, system_guid, port_guid, guid_line } =
                        std::mem::take(&mut settings);
                    let next = &mut guids[node_type as usize - 1].next;
                    let in_id = syntax::read_id(header.id).map(|(_, guid)| guid);
                    let guid = in_id.filter(|_| guid_line.is_none()).unwrap_or(*next);
                    let port_guids = if node_type == NodeType::Switch { 0 } else { header.port };
                    *next = guid.wrapping_add(1 + u64::from(port_guids));
                    let model = device.map(|device| Model { vendor: vendor.unwrap_or(0), device });
                    let header = Mention { port_guid, ..header };
                    all.records.push(Record {
                        line,
                        header,
                        node_type,
                        guid,
                        guid_line,
                        system_guid,
                        model,
                    });
                }
                Line::Port([own, far], rate) => {
                    let record = all.records.last().filter(|_| settings.guid_line.is_none());
                    let record = record.ok_or_else(|| {
                        wrong("this link has no line of `Switch` or `Ca` before it")
                    })?;
                    let own = Mention { id: record.header.id, ..own };
                    all.claims.push(Claim { line, own, far: Some(far), rate });
                }
                Line::Report(own, link) => {
                    let (far, rate) = link.unzip();
                    all.claims.push(Claim { line, own, far, rate: rate.unwrap_or_default() });
                }
                Line::Origin(guid) => all.origin = Some(guid),
                Line::Other => {}
            }
        }
        Ok(all)
    }

    fn set(&mut self, settings: &mut Settings, key: &str, value: u64) -> Option<()> {
        match key {
            "vendid" => {
                settings.vendor = Some(u32::try_from(value).ok().filter(|it| it >> 24 == 0)?)
            }
            "devid" => settings.device = Some(value.try_into().ok()?),
            "sysimgguid" => settings.system_guid = Some(value).filter(|&guid| guid != 0),
            "width" => self.usual_link.width = syntax::ibsim_width(value)?,
            _ => self.usual_link.speed = syntax::ibsim_speed(value)?,
        }
        Some(())
    }
}
