//! Fuzz targets. Each feeds the device model what a guest, a peer or a user could, and then checks
//! that those who had no part in it are still served.

#![forbid(unsafe_code)]
#![expect(clippy::unwrap_used, reason = "a panic is how a target reports a find")]

mod iwarp;
mod outside;
mod scene;
mod segments;
mod tcp;

use arbitrary::{Result, Unstructured};
use vhca_abi::{
    annotation::{Annotation, AnnotationKind, ObjectKind},
    command::{BODY_BYTES, ContextKind, InvalidatePages, Opcode, ProcessMad},
    doorbell::{Doorbell, DoorbellKind},
    ids::{Lid, Mkey, Psn, QpNumber},
    limits::{ICM_CHUNK_BYTES, PAGE_BYTES},
    mad::MAD_BYTES,
    pci::Register,
};
use vhca_hca::PacketBatch;
use vhca_sim::Memory;
use vhca_wire::Headers;

use self::scene::Scene;
pub use self::{
    iwarp::fpdus,
    outside::{datagrams, frames},
    segments::segments,
    tcp::tcp,
};

/// Accesses to the registers and to configuration space.
pub fn registers(input: &[u8]) {
    Scene::play(input, |scene, input| {
        let offset =
            if input.ratio(1, 8)? { input.arbitrary()? } else { input.choose(Register::CODES)?.1 };
        let mut value = small_word(input)?.to_le_bytes();
        let (data, now) = (&mut value[..*input.choose(&[4, 4, 4, 8, 1, 0])?], scene.sim.now());
        let (hca, env) = scene.sim.fabric.slot(0);
        match input.int_in_range(0..=5)? {
            0 => hca.read_register(env, offset, data),
            1 => hca.read_config(env, offset, data),
            2 => hca.write_config(env, offset, data),
            _ => hca.write_register(env, now, offset, data),
        }
        Ok(())
    });
}

/// Commands: those that built the scene with some bytes changed, and others made from nothing.
pub fn commands(input: &[u8]) {
    Scene::play(input, |scene, input| {
        let (opcode, mut body) = match input.arbitrary()? {
            true => *input.choose(&scene.sample_commands())?,
            false => (Opcode(input.choose(Opcode::CODES)?.1), [0; BODY_BYTES]),
        };
        for _ in 0..input.int_in_range(0..=6)? {
            let place = 4 * input.int_in_range(0..=29)?;
            body[place..place + 4].copy_from_slice(&(small_word(input)? as u32).to_le_bytes());
        }
        scene.sim.raw_command(0, opcode, &body);
        Ok(())
    });
}

/// A process's own queues and UAR. Its device must not stop.
pub fn wqes(input: &[u8]) {
    let scene = Scene::play(input, |scene, input| {
        let end = input.choose(&scene.ends)?;
        let (queue, context) = (end.qp.memory.clone(), end.context.clone());
        match input.int_in_range(0..=5)? {
            0 => {
                let doorbell = Doorbell {
                    kind: DoorbellKind(input.int_in_range(0..=8)?),
                    queue: input.int_in_range(0..=8)?,
                    index: small_word(input)? as u32,
                };
                scene.sim.ring_doorbell(&context, doorbell).ok();
            }
            1 => scribble(&scene.sim.machine(context.node).uar(context.uar), PAGE_BYTES, input)?,
            2 => scribble(&scene.srq.memory, 640, input)?,
            _ => scribble(&queue, end.qp.plan.shape.bytes(), input)?,
        }
        Ok(())
    });
    scene.assert_no_device_stopped();
}

/// A process's annotations, to a fabric that checks programs. Its device must not stop.
pub fn annotations(input: &[u8]) {
    let variety = input.first().map_or(0, |first| first | scene::CHECKED);
    let input = [&[variety], input].concat();
    let scene = Scene::play(&input, |scene, input| {
        let end = input.choose(&scene.ends)?;
        let (context, queue, bytes) =
            (end.context.clone(), end.qp.memory.clone(), end.qp.plan.shape.bytes());
        let numbers = [end.qp.number.0, end.mr.mkey.0, small_word(input)? as u32];
        let mut header = Annotation::new(
            AnnotationKind(input.int_in_range(0..=11)?),
            ObjectKind(*input.choose(&[2, 5, 5, 5, 0, 1, 3, 4, 6, 99])?),
            *input.choose(&numbers)?,
        );
        for word in header.arguments.iter_mut().chain([&mut header.stack]) {
            *word = small_word(input)? as u32;
        }
        let length = input.int_in_range(0..=24)?.min(input.len());
        let text = input.bytes(length)?;
        let process = Annotation::new(AnnotationKind::PROCESS, ObjectKind::NONE, 1);
        for doorbell in process.doorbells(&[], false).chain(header.doorbells(text, length > 9)) {
            scene.sim.ring_doorbell(&context, doorbell).ok();
        }
        if input.ratio(1, 4)? {
            let (page, pages) = (small_word(input)?, small_word(input)?);
            let command = InvalidatePages { page, pages, key: Mkey(numbers[1]), reserved: 0 };
            scene.sim.command(context.node, &command).ok();
            scribble(&queue, bytes, input)?;
        }
        let now = scene.sim.now();
        scene.sim.fabric.watch(now);
        scene.sim.fabric.waits(now);
        Ok(())
    });
    scene.assert_no_device_stopped();
}

/// The ICM of node 0.
pub fn contexts(input: &[u8]) {
    Scene::play(input, |scene, input| {
        let tables = [
            (ContextKind::QP, ICM_CHUNK_BYTES / 3),
            (ContextKind::CQ, 256),
            (ContextKind::SRQ, 192),
            (ContextKind::KEY, 384),
        ];
        let &(table, used) = input.choose(&tables)?;
        scribble(&scene.sim.icm_chunks(0, table)[0], used, input)
    });
}

/// Packets' bytes, which then reach a QP of node 0. Its device must not stop.
pub fn packets(input: &[u8]) {
    if let Ok((headers, payload)) = Headers::decode_unchecked(input) {
        assert_eq!(Headers::decode(&headers.encode(payload)), Ok((headers, payload)));
    }
    Headers::decode(input).ok();
    let scene = Scene::play(input, |scene, input| {
        let (sample, length) = *input.choose(&scene.sample_packets())?;
        let mut bytes = sample.encode(&vec![
            1;
            if input.ratio(1, 4)? {
                input.int_in_range(0..=300)?
            } else {
                length
            }
        ]);
        bytes.truncate(bytes.len() - 6);
        for _ in 0..input.int_in_range(0..=4)? {
            let place = input.choose_index(bytes.len().min(64))?;
            bytes[place] = input.arbitrary()?;
        }
        let Ok((mut headers, payload)) = Headers::decode_unchecked(&bytes) else { return Ok(()) };
        headers.bth.psn = headers.bth.psn.plus(input.int_in_range(0..=12)?);
        let now = scene.sim.now();
        let (hca, env) = scene.sim.fabric.slot(0);
        PacketBatch::with_one(headers, payload, |batch| hca.receive(env, now, 1, batch));
        Ok(())
    });
    scene.assert_no_device_stopped();
}

/// Management datagrams, to node 0's own SMA and PMA, and from its SMI and GSI QPs to all the others.
pub fn mads(input: &[u8]) {
    const ATTRIBUTES: [u8; 13] =
        [0x01, 0x10, 0x11, 0x12, 0x14, 0x15, 0x16, 0x17, 0x18, 0x19, 0x1b, 0x1d, 0x20];
    let mut scene = Scene::new(0);
    let input = &mut Unstructured::new(input);
    let mut send = || -> Result<()> {
        let mut mad = [0; MAD_BYTES];
        mad[..4].copy_from_slice(&[
            1,
            *input.choose(&[0x01, 0x81, 0x04, 0x03])?,
            1,
            *input.choose(&[1, 2, 2, 5, 0x81])?,
        ]);
        (mad[7], mad[17], mad[23]) =
            (input.int_in_range(0..=3)?, *input.choose(&ATTRIBUTES)?, input.int_in_range(0..=4)?);
        mad[32..36].fill(0xff);
        (mad[6], mad[129], mad[130]) = (1, 1, 2);
        for _ in 0..input.int_in_range(0..=16)? {
            mad[usize::from(input.arbitrary::<u8>()?)] = input.arbitrary()?;
        }
        if input.ratio(1, 4)? {
            let memory = scene.sim.machine(0).contiguous(MAD_BYTES);
            memory.write(0, &mad);
            scene
                .sim
                .command(0, &ProcessMad { address: memory.address(), port: 1, reserved: 0 })
                .ok();
        } else {
            let lid =
                *input.choose(&[Lid::PERMISSIVE, Lid(1), Lid(2), Lid(3), Lid::FIRST_MULTICAST])?;
            scene.send_mad(QpNumber((mad[1] == 0x04).into()), lid, &mad);
        }
        scene.sim.step();
        Ok(())
    };
    // The input runs out into zeroes, so the count is what ends this.
    (0..scene::MAX_MOVES / 4).try_for_each(|_| send()).ok();
    scene.assert_no_device_stopped();
}

/// Fault rules, a line for each.
pub fn rules(input: &[u8]) {
    let mut scene = Scene::new(0);
    for rule in String::from_utf8_lossy(input).lines().take(8).filter_map(|line| line.parse().ok())
    {
        let now = scene.sim.now();
        scene.sim.fabric.add_rule(now, rule).ok();
        scene.run(4);
    }
    scene.sim.fabric.clear_rules();
    scene.sim.probe(1).unwrap();
    scene.assert_recovers();
}

fn scribble(memory: &Memory, bytes: usize, input: &mut Unstructured<'_>) -> Result<()> {
    memory.write(input.choose_index(bytes)?, &[input.arbitrary()?]);
    Ok(())
}

/// Most fields mean something only when they are small, a page's address, or at their limit.
fn small_word(input: &mut Unstructured<'_>) -> Result<u64> {
    Ok(match input.int_in_range(0..=7)? {
        0 => input.arbitrary()?,
        1 => u64::from(input.arbitrary::<u8>()?) * PAGE_BYTES as u64,
        2 => *input.choose(&[u64::MAX, Psn::MAX.into(), 1 << 31, 0x0c, 0x10c])?,
        _ => input.int_in_range(0..=20)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_target_takes_random_input() {
        for target in [
            registers,
            commands,
            wqes,
            annotations,
            contexts,
            packets,
            mads,
            rules,
            frames,
            datagrams,
            fpdus,
            segments,
            tcp,
        ] {
            for seed in 0..100 {
                let mut input = vec![0; 4 * seed];
                fastrand::Rng::with_seed(seed as u64).fill(&mut input);
                target(&input);
            }
        }
        rules(b"drop=50%\nfail-dma,nth=9\nremove,for=1us,hca=node1\nhang-command");
    }
}
