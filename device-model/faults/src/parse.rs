//! Reading a rule.

use std::{str::FromStr, time::Duration};

use fastrand::Rng;
use vhca_abi::{
    command::{Opcode, Status},
    cqe::CqeStatus,
    ids::QpNumber,
    limits::MAX_PORTS,
    pci::VECTORS,
};

use crate::{
    Action, Commands, DeviceFault, EventObject, NodeFault, PacketFault, PacketFilter, PacketKind,
    Purpose, Rule, RuleError, Schedule, TimedFault, Trigger, links,
    names::{ERRNOS, EVENTS, STATUSES},
    words::{self, Options, Result, Word},
};

const ACTIONS: &str = "drop, duplicate, delay, reorder, corrupt, partition, link-down, link-up, \
    symbol-errors, train-down, traffic, crash, pause, fail-command, hang-command, lose-interrupt, fail-dma, fatal, remove, fail-registration, \
    fail-qp, fail-request, event";
const PACKET_KINDS: [(&str, PacketKind); 8] = [
    ("send", PacketKind::Send),
    ("write", PacketKind::Write),
    ("read", PacketKind::Read),
    ("read-response", PacketKind::ReadResponse),
    ("atomic", PacketKind::Atomic),
    ("atomic-response", PacketKind::AtomicResponse),
    ("ack", PacketKind::Ack),
    ("nak", PacketKind::Nak),
];
const USUAL_DELAY: Duration = Duration::from_millis(1);
/// Any less, and a rule could keep the device from all other work.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

/// A capture copies the rule into a comment on each packet for which it fires.
const MAX_RULE_BYTES: usize = 1024;

/// The rule as traces, captures and reports quote it, where a line break would begin a new record.
fn one_line(text: &str) -> Result<String> {
    let line = text.trim().replace(|c: char| c.is_control() && c.is_whitespace(), " ");
    let start = || line.escape_debug().take(40).collect::<String>();
    if line.len() > MAX_RULE_BYTES {
        let problem =
            format!("a rule has at most {MAX_RULE_BYTES} bytes, and this has {}", line.len());
        return Err(RuleError::new(start() + "...", problem));
    }
    if line.contains(char::is_control) {
        return Err(RuleError::new(start(), "a rule has no control character"));
    }
    Ok(line)
}

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self> {
        let text = &one_line(text)?;
        let (word, mut options) = words::split(text)?;
        let action = action(word, &mut options)?;
        let schedule = match &action {
            Action::Timed(fault) => schedule(fault, &mut options)?,
            _ => window(&mut options)?,
        };
        let hca = match action {
            Action::Device(..)
            | Action::Timed(TimedFault::Fatal | TimedFault::Remove | TimedFault::Event(..)) => {
                options.take("hca", Word::name)?
            }
            _ => None,
        };
        options.finish(word.key)?;
        Ok(Self { text: text.clone(), hca, action, schedule })
    }
}

fn action(word: Word<'_>, options: &mut Options<'_>) -> Result<Action> {
    let by = |options: &mut Options<'_>| options.take("by", Word::time);
    match word.key {
        "drop" => on_packets(PacketFault::Drop, word, options),
        "duplicate" => {
            on_packets(PacketFault::Duplicate(by(options)?.unwrap_or_default()), word, options)
        }
        "delay" => {
            on_packets(PacketFault::Delay(by(options)?.unwrap_or(USUAL_DELAY)), word, options)
        }
        "reorder" => on_packets(PacketFault::Reorder, word, options),
        "corrupt" => {
            let is_silent =
                options.take("crc", |word| word.one_of("", [("bad", false), ("good", true)]))?;
            on_packets(
                PacketFault::Corrupt { is_silent: is_silent.unwrap_or(false) },
                word,
                options,
            )
        }
        "partition" => partition(word, options),
        "link-down" | "link-up" => {
            Ok(Action::Timed(TimedFault::Link { place: word.name()?, up: word.key == "link-up" }))
        }
        "symbol-errors" => links::symbol_errors(word, options).map(Action::Timed),
        "train-down" => links::train_down(word, options).map(Action::Timed),
        "traffic" => links::traffic(word, options).map(Action::Timed),
        "crash" => Ok(Action::Timed(TimedFault::Node(word.node()?, NodeFault::Crash))),
        "pause" => Ok(Action::Timed(TimedFault::Node(word.node()?, NodeFault::Pause))),
        "fatal" => word.bare().map(|()| Action::Timed(TimedFault::Fatal)),
        "remove" => word.bare().map(|()| Action::Timed(TimedFault::Remove)),
        "event" => event(word, options).map(Action::Timed),
        _ => Ok(Action::Device(device_fault(word, options)?, trigger(word, None, options)?)),
    }
}

fn on_packets(fault: PacketFault, word: Word<'_>, options: &mut Options<'_>) -> Result<Action> {
    let filter = PacketFilter {
        link: options.take("link", Word::name)?,
        from: options.take("from", Word::name)?,
        to: options.take("to", Word::name)?,
        qp: options.take("qp", object)?.map(QpNumber),
        kind: options.take("opcode", |word| word.one_of("", PACKET_KINDS))?,
        is_partition: false,
    };
    Ok(Action::Packet(fault, filter, trigger(word, word.optional(Word::chance)?, options)?))
}

fn partition(word: Word<'_>, options: &mut Options<'_>) -> Result<Action> {
    let [to, from] = [Some(word.name()?), options.take("from", Word::name)?];
    if from.is_none() || from == to {
        return Err(word.wrong("a partition is between two HCAs, as in partition=node1,from=node0"));
    }
    let filter = PacketFilter { from, to, is_partition: true, ..PacketFilter::default() };
    Ok(Action::Packet(PacketFault::Drop, filter, trigger(word, None, options)?))
}

fn device_fault(word: Word<'_>, options: &mut Options<'_>) -> Result<DeviceFault> {
    let commands = || {
        let opcodes = Opcode::CODES.iter().map(|code| (code.0, Commands::Only(Opcode(code.1))));
        Ok(word.optional(|word| word.one_of("", opcodes))?.unwrap_or(Commands::All))
    };
    let out_of_memory = Status::with_errno(12);
    Ok(match word.key {
        "fail-command" => DeviceFault::Command(
            commands()?,
            options.take("status", refusal)?.unwrap_or(Status::BAD_PARAMETER),
        ),
        "hang-command" => DeviceFault::Command(commands()?, Status::PENDING),
        "fail-registration" => DeviceFault::Command(
            Commands::Registrations,
            word.optional(errno)?.unwrap_or(out_of_memory),
        ),
        "fail-qp" => DeviceFault::Command(
            Commands::QpCreations,
            word.optional(errno)?.unwrap_or(out_of_memory),
        ),
        "lose-interrupt" => {
            let vector = word.optional(|word| {
                word.number(0..=u64::from(VECTORS) - 1).map_err(|_| {
                    word.wrong(format!(
                        "expected a vector below {VECTORS}; a share is given as chance=10%"
                    ))
                })
            })?;
            DeviceFault::LoseInterrupt(vector.map(|vector| vector as u32))
        }
        "fail-dma" => DeviceFault::FailDma(word.optional(|word| {
            word.one_of("", Purpose::ALL.map(|purpose| (purpose.name(), purpose)))
        })?),
        "fail-request" => {
            let status = word.one_of("IBV_WC_", STATUSES.into_iter().zip((1..).map(CqeStatus)))?;
            DeviceFault::FailRequest(options.take("qp", object)?.map(QpNumber), status)
        }
        _ => return Err(word.wrong(format!("a rule begins with one of {ACTIONS}"))),
    })
}

fn event(word: Word<'_>, options: &mut Options<'_>) -> Result<TimedFault> {
    let (kind, owner) = word.one_of("IBV_EVENT_", EVENTS)?;
    let number = match owner {
        EventObject::Device => return Ok(TimedFault::Fatal),
        EventObject::Port => {
            let port = options.take("port", |word| word.number(1..=MAX_PORTS.into()))?;
            Some(port.unwrap_or(1) as u32)
        }
        EventObject::Qp => options.take("qp", object)?,
        EventObject::Cq => options.take("cq", object)?,
        EventObject::Srq => options.take("srq", object)?,
    };
    Ok(TimedFault::Event(kind, number))
}

fn trigger(action: Word<'_>, chance: Option<f64>, options: &mut Options<'_>) -> Result<Trigger> {
    let option = options.take("chance", |word| match chance {
        None => word.chance(),
        Some(_) => Err(word.wrong("the share is given twice")),
    })?;
    let chance = chance.or(option);
    let after = options.take("after", occasions)?;
    let every = options.take("every", positive)?;
    let count = options.take("count", positive)?;
    let nth = options.take("nth", |word| match after.or(every).or(count) {
        None => positive(word),
        Some(_) => Err(word.wrong("`nth` cannot go with after, every or count")),
    })?;
    // Two actions with one seed must not fire for the same packets.
    let seed = options.take("seed", |word| word.number(0..=u64::MAX))?.unwrap_or(1);
    let seed =
        action.key.bytes().fold(seed, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    Ok(Trigger {
        chance: chance.unwrap_or(1.0),
        after: nth.map(|nth| nth - 1).or(after).unwrap_or(0),
        every: every.unwrap_or(1),
        count: nth.map(|_| 1).or(count).unwrap_or(u64::MAX),
        random: Rng::with_seed(seed),
        seen: 0,
        firings: Default::default(),
    })
}

/// The time during which a rule is in force.
fn window(options: &mut Options<'_>) -> Result<Schedule> {
    let at = options.take("at", Word::time)?.unwrap_or_default();
    Ok(Schedule { at, count: 1, lasts: options.take("for", Word::time)?, ..Schedule::default() })
}

fn schedule(fault: &TimedFault, options: &mut Options<'_>) -> Result<Schedule> {
    let Schedule { at, lasts, .. } = window(options)?;
    let after = options.take("after", occasions)?;
    let every = options.take("every", |word| match word.time()? {
        period if period < SHORTEST_PERIOD => Err(word.wrong("it must be at least 1ms")),
        period if fault.lasts() && lasts >= Some(period) => {
            Err(word.wrong("it must be longer than `for`"))
        }
        period => Ok(period),
    })?;
    let count = options.take("count", |word| match every {
        Some(_) => positive(word),
        None => Err(word.wrong("`count` needs `every`, such as every=2s")),
    })?;
    let count = count.unwrap_or(if every.is_some() { u64::MAX } else { 1 });
    let schedule = Schedule { at, after, every: every.unwrap_or_default(), count, lasts };
    match (lasts.filter(|_| !fault.lasts()), every) {
        (None, _) => Ok(schedule),
        (Some(time), Some(period)) => {
            let repeats = time.as_nanos().div_ceil(period.as_nanos()).clamp(1, count.into());
            Ok(Schedule { count: repeats as u64, lasts: None, ..schedule })
        }
        (Some(_), None) => Err(RuleError::new(
            "for",
            "this action is over at once, so `for` says how long it repeats, and needs `every`",
        )),
    }
}

fn occasions(word: Word<'_>) -> Result<u64> {
    word.number(0..=u64::MAX).map_err(|error| match word.time() {
        Ok(_) => word.wrong("`after` takes a count; a time is given with `at`"),
        Err(_) => error,
    })
}

fn positive(word: Word<'_>) -> Result<u64> {
    word.number(1..=u64::MAX)
}

fn object(word: Word<'_>) -> Result<u32> {
    word.number(0..=0xff_ffff).map(|number| number as u32)
}

fn errno(word: Word<'_>) -> Result<Status> {
    status_or_errno(word, [])
}

fn refusal(word: Word<'_>) -> Result<Status> {
    let own = Status::CODES.iter().map(|code| (code.0, Status(code.1)));
    let own = own.filter(|code| !matches!(code.1, Status::PENDING | Status::OK | Status::ERRNO));
    status_or_errno(word, own)
}

fn status_or_errno(
    word: Word<'_>,
    statuses: impl IntoIterator<Item = (&'static str, Status)>,
) -> Result<Status> {
    let errnos = ERRNOS.map(|(name, errno)| (name, Status::with_errno(errno)));
    match word.number(1..=u8::MAX.into()) {
        Ok(number) => Ok(Status::with_errno(number as u8)),
        Err(_) => word
            .one_of("", statuses.into_iter().chain(errnos))
            .map_err(|error| error.or("an errno from 1 to 255")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn firings(rule: &str) -> Vec<u32> {
        let Action::Packet(_, _, mut trigger) = rule.parse::<Rule>().unwrap().action else {
            panic!("{rule}")
        };
        (1..=1000).filter(|_| trigger.fires()).collect()
    }

    #[test]
    fn counts_pick_their_occasions() {
        assert_eq!(firings("drop,nth=7"), [7]);
        assert_eq!(firings("drop, after=10, every=5, count=3"), [15, 20, 25]);
        assert_eq!(firings("drop=0%"), []);
        assert_eq!(firings("drop").len(), 1000);
    }

    #[test]
    fn a_seed_repeats_its_choices_and_no_others() {
        assert!((70..130).contains(&firings("drop=10%").len()));
        assert_eq!(firings("drop=10%,seed=5"), firings("drop,chance=10%,seed=5"));
        assert_ne!(firings("drop=10%,seed=5"), firings("drop=10%,seed=6"));
        assert_ne!(firings("drop=10%"), firings("delay=10%"));
    }

    #[test]
    fn every_action_takes_at_for_and_after() {
        for action in ACTIONS.split(", ") {
            let rest = match action {
                "link-down" | "link-up" | "train-down" | "crash" | "pause" => "=node1",
                "symbol-errors" => "=1e-9,link=node1",
                "traffic" => "=uniform",
                "partition" => "=node1,from=node0",
                "fail-request" => "=GENERAL_ERR",
                "event" => "=QP_FATAL,every=1s",
                "fatal" => ",every=1s",
                _ => "",
            };
            let rule: Rule = format!("{action}{rest},at=1s,for=2500ms,after=3").parse().unwrap();
            let Schedule { at, count, lasts, .. } = rule.schedule;
            assert_eq!(at.as_secs(), 1);
            assert!(matches!((count, lasts), (1, Some(_)) | (3, None)), "{action}");
        }
    }

    #[test]
    fn a_rule_of_several_lines_is_quoted_on_one() {
        assert_eq!("drop,\r\n\tnth=7\n".parse::<Rule>().unwrap().text, "drop,   nth=7");
    }

    #[test]
    fn a_bad_rule_is_refused_by_its_wrong_part() {
        for (rule, said) in [
            (" ", "a rule is needed"),
            (&format!("drop{}", ",".repeat(1021)), "a rule has at most 1024 bytes"),
            ("drop,from=\x1b", "a rule has no control character"),
            ("drop,nth=18446744073709551616", "from 1 to 18446744073709551615"),
            ("fatal,at=600years", "a time is at most 500 years"),
            ("fatal,at=99999999999999999999s", "at most 500 years"),
            ("dorp=2%", "`dorp=2%`: a rule begins with one of drop,"),
            ("drop=2", "`drop=2`: expected a share"),
            ("drop=101%", "`drop=101%`: expected a share"),
            ("drop=NaN%", "`drop=NaN%`: expected a share"),
            ("drop=2%,lnk=a", "`lnk=a`: `drop` has no such option; it has link, from,"),
            ("drop,qp=1,qp=2", "`qp=2`: `qp` is given twice"),
            ("drop=1%,chance=5%", "`chance=5%`: the share is given twice"),
            ("drop,opcode=ping", "`opcode=ping`: expected one of send,"),
            ("drop,nth=0", "`nth=0`: expected a whole number from 1"),
            ("drop,nth=2,every=3", "`nth=2`: `nth` cannot go with"),
            ("delay,by=5", "`by=5`: expected a time with its unit"),
            ("link-down", "`link-down`: expected a name"),
            ("link-down=a,for=2s,every=1s", "`every=1s`: it must be longer"),
            ("symbol-errors=100,link=a", "`symbol-errors=100`: expected a bit error rate"),
            ("symbol-errors=NaN/s,link=a", "expected a bit error rate"),
            ("symbol-errors=1%", "name the cable"),
            ("train-down=a,width=3X", "`width=3X`: expected one of 1X,"),
            ("traffic=incast", "name the receiver"),
            ("traffic=uniform,load=0%", "more than 0%"),
            ("traffic=uniform,by=2", "`by=2`: `traffic` has no such option"),
            ("fatal,for=2s", "needs `every`"),
            (
                "crash=node1,after=2s",
                "`after=2s`: `after` takes a count; a time is given with `at`",
            ),
            ("crash", "`crash`: expected a node"),
            ("pause=switch", "`pause=switch`: expected a node"),
            ("partition=a", "between two HCAs"),
            ("partition=a,from=a", "between two HCAs"),
            ("fatal=1", "`fatal=1`: `fatal` takes no value"),
            ("fatal,count=2", "`count=2`: `count` needs `every`"),
            ("fatal,every=0s", "`every=0s`: it must be at least"),
            ("fail-command=MAKE_QP", "`fail-command=MAKE_QP`: expected one of QUERY_DEVICE,"),
            ("fail-command,status=OK", "`status=OK`: expected one of BAD_OPCODE,"),
            ("fail-qp=EWHAT", "`fail-qp=EWHAT`: expected one of EPERM,"),
            ("fail-qp=256", "ETIMEDOUT, or an errno from 1 to 255"),
            ("fail-dma=rings", "expected one of command, context,"),
            ("fail-request=SUCCESS", "expected one of LOC_LEN_ERR,"),
            ("event=CQ_ERR,qp=4", "`qp=4`: `event` has no such option; it has cq,"),
        ] {
            let error = rule.parse::<Rule>().unwrap_err().to_string();
            assert!(error.contains(said), "{rule}: {error}");
        }
    }
}
