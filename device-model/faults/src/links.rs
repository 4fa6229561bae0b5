//! The rules for what happens on links: symbol errors, training down, and traffic.

use vhca_management::{Link, Speed, Width};

use crate::{
    TimedFault,
    words::{Options, Result, Word},
};

/// No link has more errors than the fastest has bits.
const MOST_PER_SECOND: f64 = 1e12;

/// How often a cable spoils a symbol, in each direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorRate {
    /// In this share of the packets, and never between them.
    PerPacket(f64),
    /// With this bit error rate.
    PerBit(f64),
    /// This many times in a second.
    PerSecond(f64),
}

/// The packets that HCAs with no guest send.
#[derive(Clone, Debug, PartialEq)]
pub struct Traffic {
    /// Who sends to whom.
    pub pattern: Pattern,
    /// The senders, if not all HCAs with no guest. `*` and `?` are wildcards.
    pub from: Option<String>,
    /// The receivers, likewise.
    pub to: Option<String>,
    /// The share of its link's rate that each sender offers.
    pub share: f64,
    /// The SL, unless the SA is asked for each path's.
    pub service_level: Option<u8>,
    /// The seed of the pattern's choices.
    pub seed: u64,
}

/// Who sends to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Each sender spreads its packets over receivers that are drawn at random.
    Uniform,
    /// Each sender has one receiver, drawn at random, and no two have the same.
    Permutation,
    /// Each sender has the receiver that comes this many places after it, or half way round.
    Shift(Option<u64>),
}

fn seed(options: &mut Options<'_>) -> Result<u64> {
    Ok(options.take("seed", |word| word.number(0..=u64::MAX))?.unwrap_or(1))
}

pub(crate) fn symbol_errors(word: Word<'_>, options: &mut Options<'_>) -> Result<TimedFault> {
    let up_to =
        |text: &str, most: f64| text.trim().parse().ok().filter(|rate| (0.0..most).contains(rate));
    let rate = match word.text_value().strip_suffix("/s") {
        Some(count) => up_to(count, MOST_PER_SECOND).map(ErrorRate::PerSecond),
        None => word
            .chance()
            .ok()
            .map(ErrorRate::PerPacket)
            .or(up_to(word.text_value(), 1.0).map(ErrorRate::PerBit)),
    };
    let rate = rate.ok_or_else(|| {
        word.wrong("expected a bit error rate such as 1e-9, a count such as 100/s, or a share of the packets such as 1%")
    })?;
    let place = options.take("link", Word::name)?;
    let place = place.ok_or_else(|| word.wrong("name the cable, as in link=leaf0:3"))?;
    Ok(TimedFault::SymbolErrors { place, rate, seed: seed(options)? })
}

pub(crate) fn train_down(word: Word<'_>, options: &mut Options<'_>) -> Result<TimedFault> {
    let width =
        options.take("width", |word| word.one_of("", Width::ALL.map(|it| (it.name(), it))))?;
    let speed =
        options.take("speed", |word| word.one_of("", Speed::ALL.map(|it| (it.name(), it))))?;
    let usual_width = if speed.is_some() { Link::BEST.width } else { Width::X1 };
    let best =
        Link { width: width.unwrap_or(usual_width), speed: speed.unwrap_or(Link::BEST.speed) };
    Ok(TimedFault::TrainDown { place: word.name()?, best })
}

pub(crate) fn traffic(word: Word<'_>, options: &mut Options<'_>) -> Result<TimedFault> {
    let patterns = [
        ("uniform", (Pattern::Uniform, false)),
        ("permutation", (Pattern::Permutation, false)),
        ("shift", (Pattern::Shift(None), false)),
        ("incast", (Pattern::Uniform, true)),
    ];
    let (mut pattern, needs_receiver) = word.one_of("", patterns)?;
    if let Pattern::Shift(by) = &mut pattern {
        *by = options.take("by", |word| word.number(0..=u32::MAX.into()))?;
    }
    let from = options.take("from", Word::name)?;
    let to = options.take("to", Word::name)?;
    if needs_receiver && to.is_none() {
        return Err(word.wrong("name the receiver, as in to=node1"));
    }
    let share = options.take("load", |word| match word.chance()? {
        0.0 => Err(word.wrong("the load must be more than 0%")),
        share => Ok(share),
    })?;
    let service_level = options.take("sl", |word| word.number(0..=15))?.map(|level| level as u8);
    Ok(TimedFault::Traffic(Traffic {
        pattern,
        from,
        to,
        share: share.unwrap_or(1.0),
        service_level,
        seed: seed(options)?,
    }))
}
