//! NCCL's topology files, alone and laid over a machine.

use proptest::prelude::*;
use tutti_mock_cuda::sysfs::Tree;
use tutti_topology::{Error, Source, Topology};

use crate::{detect, ids, to_gpus, to_nics};

const FILE: &str = r#"<?xml version="1.0"?>
<system version="1">
  <cpu numaid="1" affinity="0000000c" arch="arm64">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s" link_width="16"> <!-- invented -->
      <pci busid="0000:00:1a.0" class="0x03">
        <gpu sm="90"><nvlink target="0000:00:1b.0" count="6" tclass="0x030200"/><c2c bw="45000" count="10"/></gpu>
      </pci>
      <pci busid="0000:00:1e.0"/>
    </pci>
    <nic><net name="eth9" speed="25000"/></nic>
  </cpu>
  <cpu numaid="0" affinity="3">
    <pci busid="0000:00:1b.0" link_speed="Unknown" link_width="0">
      <gpu sm="90"><nvlink target="0000:00:1c.0" count="6" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:00:1c.0"><gpu><nvlink target="0000:00:1b.0" count="6"/></gpu></pci>
  </cpu>
</system>"#;

fn read(text: impl AsRef<[u8]>) -> Result<Topology, Error> {
    let tree = Tree::empty();
    std::fs::write(tree.path().join("a.xml"), text).unwrap();
    Topology::from_nccl_xml(&tree.path().join("a.xml"))
}

#[test]
fn a_bus_id_that_is_repeated_gets_a_warning() {
    let machine = read(FILE.replace("1e.0", "1a.0")).unwrap();
    assert_eq!(machine.warnings, ["the file repeats busid 0000:00:1a.0; the first counts"]);
    assert_eq!((machine.gpus.len(), machine.pci[0].class), (3, Some(0x03_0000)));
}

#[test]
fn a_file_alone_is_a_machine() {
    let machine = read(FILE).unwrap();
    assert_eq!((machine.architecture.as_deref(), &machine.numa_nodes[1].cpus), (Some("aarch64"), &ids("2-3")));
    assert_eq!(Vec::from_iter(machine.gpus.iter().map(|gpu| gpu.numa_node)), [Some(1), Some(0), Some(0)]);
    assert_eq!((to_gpus(&machine, 0), to_nics(&machine, 0)), ("LOC NVL NVB".into(), "P2C".into()));
    assert_eq!((machine.gpus[0].c2c_mbyte, machine.pci[0].class), (Some(450_000), Some(0x03_0000)));
    assert_eq!(read(FILE.replace("numaid=\"0\"", "numaid=\"-1\"")).unwrap().gpus[1].numa_node, None);
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let shouted = FILE.replace("0x0", "0X0").replace("1a.0", "1A.0").replace("pci", "PCI").replace("busid", "BusId");
    let variants = [
        FILE.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{FILE}").into_bytes(),
        format!("\n\n  {FILE}\n\n").into_bytes(),
        FILE.replace('"', "'").into_bytes(),
        FILE.replace("=\"0", "= \" 0").into_bytes(),
        FILE.replace("0000:00:", "00000000:00:").replace("16 GT/s", "16.0 GT/s PCIe").into_bytes(),
        FILE.replace("<nic>", "<pcilink target=\"ffff:ff:02.0\"/><nic>").into_bytes(),
        [FILE.as_bytes(), b"<!-- caf\xe9 -->"].concat(),
        shouted.into_bytes(),
    ];
    variants.iter().for_each(|text| assert_eq!(read(text), read(FILE), "{}", String::from_utf8_lossy(text)));
}

#[test]
fn a_wrong_file_is_refused_with_its_line() {
    let deep = format!("<system><cpu>{}{}</cpu></system>", "<a>".repeat(5000), "</a>".repeat(5000));
    let gpus: String = (0..300).map(|at| format!("<pci busid='{at}:0:0.0' class='0x03'/>")).collect();
    let cases = [
        (FILE[..400].into(), "not well-formed XML"),
        (String::new(), "not well-formed XML"),
        (FILE.replace("1e.0", "1e"), "line 8: <pci> has busid=\"0000:00:1e\""),
        (format!("\n\n{}", FILE.replace("1e.0", "1e")), "line 10: <pci> has busid"),
        (FILE.replace("busid=\"0000:00:1e.0\"", ""), "line 8: <pci> has no busid"),
        (FILE.replace("<pci busid=\"0000:00:1e.0\"", "<pic busid=\"0000:00:1e.0\""), "line 8: <pic> does not belong"),
        (FILE.replace("numaid=\"0\"", "numaid=\"1\""), "line 12: <cpu> repeats numaid 1"),
        (FILE.replace("numaid=\"0\"", "numaid=\"one\""), "line 12: <cpu> has numaid=\"one\""),
        (FILE.replace("affinity=\"3\"", "affinity=\"0-1\""), "line 12: <cpu> has affinity=\"0-1\""),
        (FILE.replace("version=\"1\"", "version=\"3\""), "line 2: <system> has version 3"),
        ("<graphs version='1'/>".into(), "<graphs> is the root"),
        ("<system/>".into(), "has no <cpu>"),
        ("<!DOCTYPE topology SYSTEM 'hwloc2.dtd'><topology/>".into(), "hwloc"),
        (FILE.chars().flat_map(|it| [it, '\0']).collect(), "not UTF-8"),
        (deep, "nested more than 32 deep"),
        (format!("<system>{}</system>", "<cpu/>".repeat(9000)), "8192 elements"),
        (format!("<system><cpu>{gpus}</cpu></system>"), "has 300 GPUs"),
        (format!("{FILE}{}", " ".repeat(1 << 20)), "larger than 1 MiB"),
    ];
    for (text, cause) in cases {
        let error = read(text).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("a.xml"), "{cause:?} in {error}");
    }
}

/// The file's machine as its guest sees it: flat, with two of its GPUs.
fn guest(nodes: u32) -> Tree {
    let tree = Tree::regular(nodes, 1, 4 / nodes, 1);
    tree.gpu("0000:00:1a.0", -1);
    tree.gpu("0000:00:1b.0", -1);
    tree.nic("0000:00:1e.0", -1, "eth0", 100_000);
    tree.nic("0000:00:1f.0", -1, "eth9", -1);
    tree
}

#[test]
fn a_file_places_the_devices_that_the_machine_has() {
    for nodes in [1, 2] {
        let tree = guest(nodes);
        assert_eq!(to_nics(&detect(tree.path()), 0), if nodes == 1 { "PHB PHB" } else { "? ?" });
        let machine = Source::new(Some(tree.path()), Some(tree.file("a.xml", FILE))).detect().unwrap();
        assert_eq!([0, 1].map(|gpu| to_nics(&machine, gpu)), ["PIX P2C", "SYS SYS"]);
        assert_eq!((to_gpus(&machine, 0), machine.nics[1].mbit()), ("LOC NVL".into(), Some(25_000)));
        assert_eq!([0, 1].map(|at| machine.cpus_beside(&machine.gpus[at]).unwrap().to_string()), ["2-3", "0-1"]);
        assert!(machine.warnings[0].ends_with("names 1 PCI device that this machine does not have"));
    }
}

#[test]
fn the_daemons_file_is_found_and_another_machines_is_not_used() {
    let tree = guest(2);
    tree.file("var/run/nvidia-topologyd/virtualTopology.xml", FILE);
    assert_eq!(detect(tree.path()).gpus[0].numa_node, Some(1));
    tree.file("var/run/nvidia-topologyd/virtualTopology.xml", FILE.replace("0000:00:", "0000:77:"));
    let machine = detect(tree.path());
    assert_eq!((machine.gpus.len(), machine.gpus[0].numa_node), (2, None));
    assert!(machine.warnings[0].contains("is not used"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn an_edited_file_is_refused_or_makes_a_whole_machine(
        edits in prop::collection::vec((0..FILE.len(), prop::sample::select(b"019afx-:, \"<>/".to_vec())), 1..3),
    ) {
        let mut text = FILE.as_bytes().to_vec();
        edits.iter().for_each(|&(at, byte)| text[at] = byte);
        if let Ok(machine) = read(text) {
            prop_assert!(machine.gpus.iter().all(|gpu| machine.function(gpu.bus_id).is_some()));
            prop_assert_eq!(serde_json::from_value::<Topology>(machine.to_json()).unwrap(), machine);
        }
    }
}
