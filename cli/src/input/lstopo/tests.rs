//! What the installed lstopo cannot write for a simulated machine. The attributes are those of
//! hwloc's `topology-xml.c`.

use gpu_affinity_core::node::{Fabric, NumaId};
use proptest::prelude::*;

use super::read;
use crate::fuzz;
use crate::input::links::Link;
use crate::input::xml;

/// Version 3: two AMD GPUs of one hive, three NVIDIA GPUs of which two are linked, and an adapter.
const VERSION_3: &str = r#"<topology version="3.0">
<object type="Machine" cpuset="0x00000001,,0x00000001" complete_nodeset="0x00000003">
 <object type="Package" cpuset="0x00000001">
  <object type="MemCache"><object type="NUMANode" os_index="0" local_memory="4096"/></object>
  <object type="PU" os_index="0" cpuset="0x00000001"/>
  <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0380 [1002:7408] [1002:0b0c] 00 00">
   <object type="OSDev" name="rsmi0" subtype="RSMI" osdev_type="12"><info name="XGMIHiveID" value="a1"/></object></object>
  <object type="PCIDev" pci_busid="0000:02:00.0" pci_type="0380 [1002:7408] [1002:0b0c] 00 00">
   <object type="OSDev" name="rsmi1" subtype="RSMI" osdev_type="12"><info name="XGMIHiveID" value="a1"/></object></object>
 </object>
 <object type="Package" cpuset="0x00000001,,0x0">
  <object type="NUMANode" os_index="1" local_memory="4096"/>
  <object type="PU" os_index="64" cpuset="0x00000001,,0x0"/>
  <object type="Bridge" bridge_type="0-1" bridge_pci="10000:[80-8f]">
   <object type="PCIDev" pci_busid="10000:80:01.0" pci_type="0302 [10de:20b0] [10de:134f] a1 00"><object type="OSDev" gp_index="7"/></object>
   <object type="PCIDev" pci_busid="10000:80:02.0" pci_type="0302 [10de:20b0] [10de:134f] a1 00"><object type="OSDev" gp_index="8"/></object>
   <object type="PCIDev" pci_busid="10000:80:03.0" pci_type="0302 [10de:20b0] [10de:134f] a1 00"><object type="OSDev" gp_index="9"/></object>
   <object type="PCIDev" pci_busid="10000:80:04.0" pci_type="0207 [15b3:101b] [15b3:0007] 00 00">
    <object type="OSDev" name="ib0" osdev_type="16"><info name="Port1State" value="4"/></object>
    <object type="OSDev" name="mlx5_0" osdev_type="48"><info name="Port1State" value="4"/></object></object>
  </object>
 </object>
</object>
<distances2 type="NUMANode" nbobjs="2" kind="5" name="NUMALatency" indexing="os">
 <indexes length="4">1 0 </indexes><u64values length="6">10 31 </u64values><u64values length="6">32 10 </u64values></distances2>
<distances2hetero nbobjs="3" kind="25" name="NVLinkBandwidth">
 <indexes length="24">OSDev:9 OSDev:8 OSDev:7 </indexes><u64values length="18">9 5 0 5 9 0 0 0 9 </u64values></distances2hetero>
</topology>"#;

#[test]
fn version_3_gives_its_devices_distances_and_links() {
    let export = read(VERSION_3).unwrap();
    let node = &export.node;
    assert_eq!(node.cpus().to_string(), "0,64");
    assert_eq!(node.distance(NumaId(1), NumaId(0)), Some(31));
    assert_eq!(node.distance(NumaId(0), NumaId(1)), Some(32));
    let homes: Vec<u32> = node.gpus.iter().map(|gpu| gpu.pci.numa[0].0).collect();
    assert_eq!(homes, [0, 0, 1, 1, 1]);
    assert_eq!(node.gpus[2].pci.host_bridge, "pci10000:80");
    let ports: Vec<String> = node.nics.iter().map(ToString::to_string).collect();
    assert_eq!(ports, ["mlx5_0:1"]);
    let link = |a: usize, b: usize| export.links.between(&node.gpus[a], &node.gpus[b]);
    assert_eq!(link(0, 1), Some(Link::Xgmi));
    assert_eq!(link(2, 3), Some(Link::Absent));
    assert_eq!(link(3, 4), Some(Link::Nv(None)));
    assert!(!export.partial);
}

#[test]
fn an_active_port_without_a_lid_is_on_ethernet_whatever_its_adapters_class() {
    let ports = r#"<info name="Port1State" value="4"/><info name="Port1LID" value="0x2a"/>
        <info name="Port2State" value="4"/><info name="Port2LID" value="0x0"/>
        <info name="Port3State" value="1"/><info name="Port3LID" value="0x0"/>"#;
    let export = VERSION_3.replace(r#"<info name="Port1State" value="4"/>"#, ports);
    let nics = read(&export).unwrap().node.nics;
    let fabrics: Vec<Fabric> = nics.iter().map(|nic| nic.fabric).collect();
    assert_eq!(
        fabrics,
        [Fabric::InfiniBand, Fabric::Roce, Fabric::InfiniBand]
    );
}

fn version_1(objects: &str) -> String {
    format!(r#"<topology><object type="Machine" cpuset="0xf...f">{objects}</object></topology>"#)
}

#[test]
fn version_1_keeps_a_numa_node_that_has_cpus_and_no_memory() {
    let export = version_1(
        r#"<object type="NUMANode" os_index="0" cpuset="0x1" nodeset="0x1" local_memory="4096">
             <object type="PU" os_index="0" cpuset="0x1"/></object>
           <object type="NUMANode" os_index="1" cpuset="0x2" nodeset="0x0">
             <object type="PU" os_index="1" cpuset="0x2"/></object>
           <object type="NUMANode" os_index="2" cpuset="0x0" nodeset="0x0"/>"#,
    );
    let numa = read(&export).unwrap().node.numa;
    let numa = numa
        .iter()
        .map(|numa| (numa.cpus.to_string(), numa.has_memory));
    assert_eq!(
        numa.collect::<Vec<_>>(),
        [("0".into(), true), ("1".into(), false)]
    );
}

#[test]
fn version_1_without_a_numa_node_has_one() {
    let export = version_1(
        r#"<object type="Socket" cpuset="0x1"><object type="Cache" depth="3" cpuset="0x1">
           <object type="PU" os_index="0" cpuset="0x1"/></object></object>"#,
    );
    let node = read(&export).unwrap().node;
    assert_eq!((node.numa.len(), node.numa[0].has_memory), (1, true));
    assert_eq!(node.cores[0].l3, Some(0));
}

#[test]
fn errors_name_the_line_and_the_value() {
    for (from, to, expected) in [
        ("MemCache", "Attic", r#"line 4: "Attic" is not a type"#),
        ("\"64\"", "\"0\"", "line 13: CPU 0 is listed twice"),
        ("\"64\"", "\"16384\"", "line 13: this CPU has no os_index"),
        (
            ",,0x0\">",
            ",,0xg\">",
            "line 11: cpuset \"0x00000001,,0xg\"",
        ),
        ("0000:02:", "0000:01:", "line 8: 0000:01:00.0 is listed"),
        ("0000:02:", "0000:2x:", r#"line 8: "0000:2x:00.0" is not"#),
        ("0207 [", "net [", r#"line 18: "net [15b3:101b]"#),
        ("32 10 ", "32 ", "line 24: this table has 3 values for 2"),
        ("32 10 ", "3,2 10", r#"line 24: "3,2" is not a number"#),
        (
            "type=\"NUMANode\" os_index=\"1\"",
            "type=\"Misc\"",
            "it leaves out the NUMA node of CPU 64; export the whole machine",
        ),
    ] {
        let error = read(&VERSION_3.replacen(from, to, 1)).unwrap_err();
        assert!(error.starts_with(expected), "{to}: {error}");
    }
}

proptest! {
    #![proptest_config(fuzz::config())]

    #[test]
    fn a_damaged_export_gives_a_sound_machine_or_a_one_line_error(edits in fuzz::edits()) {
        match read(&xml::decode(&fuzz::apply(VERSION_3.as_bytes(), &edits))) {
            Ok(export) => {
                let node = export.node;
                let threads: usize = node.cores.iter().map(|core| core.threads.len()).sum();
                prop_assert_eq!(threads, node.cpus().len());
                prop_assert!(node.numa.iter().all(|numa| numa.distances.len() == node.numa.len()));
            }
            Err(error) => prop_assert!(!error.is_empty() && !error.contains(char::is_control), "{error:?}"),
        }
    }
}
