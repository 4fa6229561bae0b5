//! Large dumps, as ibnetdiscover prints them.

use std::fmt::Write;

/// Three tiers of switches with 40 ports, in pods of 400 HCAs.
pub fn fat_tree(pods: u64) -> String {
    let switch = |tier: u64, number: u64| ('S', 0x0002_c903_0100_0000 + (tier << 20) + number);
    let mut links = Vec::new();
    for pod in 0..pods {
        for (near, far) in (0..20).flat_map(|near| (0..20).map(move |far| (near, far))) {
            let [leaf, middle] = [switch(1, 20 * pod + near), switch(2, 20 * pod + far)];
            let hca = ('H', 0x0002_c903_0200_0000 + 400 * pod + 20 * near + far);
            links.push([(leaf, 1 + far), (hca, 1)]);
            links.push([(leaf, 21 + far), (middle, 1 + near)]);
            links.push([(middle, 21 + near), (switch(3, 20 * far + near), 1 + pod)]);
        }
    }
    let mut ends: Vec<_> = links.iter().flat_map(|&[a, b]| [(a, b), (b, a)]).collect();
    ends.sort_unstable();
    let mut text = String::new();
    for record in ends.chunk_by(|a, b| a.0.0 == b.0.0) {
        let (kind, guid) = record[0].0.0;
        write!(text, "\nvendid=0x2c9\ndevid=0x1021\nsysimgguid={guid:#x}\n").unwrap();
        match kind {
            'S' => writeln!(text, "switchguid={guid:#x}({guid:x})\nSwitch\t40 \"S-{guid:016x}\"\t\t# \"S{guid:x}\" base port 0 lid 0 lmc 0"),
            _ => writeln!(text, "caguid={guid:#x}\nCa\t1 \"H-{guid:016x}\"\t\t# \"H{guid:x}\""),
        }
        .unwrap();
        for &((_, port), ((far_kind, far), far_port)) in record {
            let [own_guid, far_guid] = [(kind, guid), (far_kind, far)].map(|(kind, guid)| {
                if kind == 'H' { format!("({guid:x}) ") } else { String::new() }
            });
            let own_lid = if kind == 'H' { "lid 0 lmc 0 " } else { "" };
            writeln!(text, "[{port}]{own_guid}\t\"{far_kind}-{far:016x}\"[{far_port}]{far_guid}\t\t# {own_lid}\"{far_kind}{far:x}\" lid 0 4xHDR").unwrap();
        }
    }
    text
}
