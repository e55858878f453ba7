//! A sample of each version of each format that users keep. The samples are never edited.

use std::path::{Path, PathBuf};

use tutti_sim::{Blueprint, Cluster, Constants, Gpu, Network, Routing, Shape};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

#[test]
fn a_cluster_file_of_version_1_is_read_whole() {
    let cluster = Cluster::read(&sample("cluster-1.toml")).unwrap();
    let blueprint = Blueprint {
        gpu: Gpu::H200,
        nodes: 12,
        gpus_per_node: 4,
        nvlink_nodes: None,
        nvlink_gbyte: 375.0,
        pci_gbyte: 50.5,
        network: Network::Roce,
        nics_per_node: Some(2),
        nic_gbit: 300.0,
        shape: Shape::DualPlane,
        leaf_ports: 4,
        pod_leaves: 3,
        oversubscription: 2.0,
        core_oversubscription: 1.5,
    };
    assert_eq!((cluster.name.as_deref(), cluster.blueprint()), (Some("Hall B"), Some(&blueprint)));
    assert_eq!((cluster.routing, cluster.pxn, cluster.collnet), (Routing::Hashed, false, true));
}

#[test]
fn a_host_of_version_1_is_read_whole() {
    // Two GPUs of capability 8.0 with eight NVLinks each, an EFA, and a slower NIC that is left out.
    let usual = Blueprint { gpus_per_node: 2, nvlink_gbyte: 200.0, network: Network::Efa, ..Blueprint::of(Gpu::A100) };
    let expected = Blueprint { nics_per_node: Some(1), nic_gbit: 100.0, ..usual };
    assert_eq!(Blueprint::of_host(&sample("host-1.json"), None).unwrap(), expected);
}

/// The keys of a file of constants, and those that are written once it has been read.
fn stored_and_read(name: &str) -> [toml::Table; 2] {
    let file = sample(name);
    let texts = [std::fs::read_to_string(&file).unwrap(), Constants::read(&file).unwrap().to_toml()];
    texts.map(|text| toml::from_str(&text).unwrap())
}

#[test]
fn constants_of_version_1_are_read_whole_and_get_the_built_in_ones_that_they_lack() {
    let [mut expected, read] = stored_and_read("constants-1.toml");
    let built_in: toml::Table = toml::from_str(&Constants::default().to_toml()).unwrap();
    let gpus = expected["gpu"].as_table_mut().unwrap();
    for (_, gpu) in gpus.iter_mut() {
        gpu.as_table_mut().unwrap().insert("ll128_gap".into(), 1.0.into());
    }
    gpus.insert("gb200".into(), built_in["gpu"]["gb200"].clone());
    expected.insert("compute".into(), built_in["compute"].clone());
    expected.insert("version".into(), 3.into());
    assert_eq!(read, expected);
}

#[test]
fn constants_of_version_2_are_read_whole() {
    let [mut expected, read] = stored_and_read("constants-2.toml");
    expected.insert("version".into(), 3.into());
    assert_eq!(read, expected);
}

#[test]
fn constants_of_version_3_are_read_whole() {
    let [stored, read] = stored_and_read("constants-3.toml");
    assert_eq!(read, stored);
}
