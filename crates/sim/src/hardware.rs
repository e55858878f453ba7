//! What the makers state about GPUs and their usual hosts. What they achieve is in the [constants](crate::Constants).

use crate::text::named;

named! {
    /// A kind of GPU, with the host that it usually comes in.
    Gpu, "GPU" {
        /// Eight on an NVSwitch.
        A100 = "a100",
        /// Eight on an NVSwitch that can reduce.
        H100 = "h100",
        /// An H100 with more memory.
        H200 = "h200",
        /// An H100's links, and under a sixth of its computation.
        H20 = "h20",
        /// Eight on an NVSwitch that can reduce.
        B200 = "b200",
        /// Four, linked to each other without a switch.
        Gh200 = "gh200",
        /// Four in a host, and 72 on the NVSwitches of an NVL72 rack.
        Gb200 = "gb200",
        /// A GB200 with more memory and faster NICs.
        Gb300 = "gb300",
        /// No GPU: ranks are processes with buffers in host memory.
        None = "none",
    }
}

named! {
    /// What carries data between hosts.
    Network, "fabric" {
        /// InfiniBand.
        Infiniband = "infiniband",
        /// RDMA over converged Ethernet.
        Roce = "roce",
        /// Amazon's Elastic Fabric Adapter.
        Efa = "efa",
        /// HPE's Slingshot.
        Slingshot = "slingshot",
        /// TCP sockets.
        Tcp = "tcp",
    }
}

pub(crate) struct Datasheet {
    /// Compute capability, times ten.
    pub capability: u32,
    pub multiprocessors: u32,
    /// GB/s each way to the host's other GPUs, and to the GPU's NICs.
    pub nvlink_gbyte: f64,
    pub pci_gbyte: f64,
    /// Dense, in bf16.
    #[cfg_attr(not(feature = "studies"), allow(dead_code, reason = "only training steps need it"))]
    pub teraflops: f64,
    #[cfg_attr(not(feature = "studies"), allow(dead_code, reason = "only training steps need it"))]
    pub memory_gib: f64,
    pub memory_gbyte: f64,
    pub per_node: u32,
    /// The most GPUs that NVLink joins across hosts, or zero.
    pub per_rack: u32,
    pub network: Network,
    pub nic_gbit: f64,
}

impl Gpu {
    pub(crate) fn datasheet(self) -> Datasheet {
        let h100 = Datasheet {
            capability: 90,
            multiprocessors: 132,
            nvlink_gbyte: 450.0,
            pci_gbyte: 63.0,
            teraflops: 989.0,
            memory_gib: 80.0,
            memory_gbyte: 3350.0,
            per_node: 8,
            per_rack: 0,
            network: Network::Infiniband,
            nic_gbit: 400.0,
        };
        match self {
            Self::A100 => Datasheet {
                capability: 80,
                multiprocessors: 108,
                nvlink_gbyte: 300.0,
                pci_gbyte: 31.5,
                teraflops: 312.0,
                memory_gbyte: 2039.0,
                nic_gbit: 200.0,
                ..h100
            },
            Self::H100 => h100,
            Self::H200 => Datasheet { memory_gib: 141.0, memory_gbyte: 4800.0, ..h100 },
            Self::H20 => {
                Datasheet { multiprocessors: 78, teraflops: 148.0, memory_gib: 96.0, memory_gbyte: 4000.0, ..h100 }
            }
            Self::B200 => Datasheet {
                capability: 100,
                multiprocessors: 148,
                nvlink_gbyte: 900.0,
                pci_gbyte: 126.0,
                teraflops: 2250.0,
                memory_gib: 180.0,
                memory_gbyte: 8000.0,
                ..h100
            },
            Self::Gh200 => Datasheet {
                pci_gbyte: 126.0,
                memory_gib: 96.0,
                memory_gbyte: 4000.0,
                per_node: 4,
                network: Network::Slingshot,
                nic_gbit: 200.0,
                ..h100
            },
            Self::Gb200 => Datasheet {
                multiprocessors: 152,
                teraflops: 2500.0,
                memory_gib: 185.0,
                per_node: 4,
                per_rack: 72,
                ..Self::B200.datasheet()
            },
            Self::Gb300 => Datasheet { memory_gib: 278.0, nic_gbit: 800.0, ..Self::Gb200.datasheet() },
            // One core's copies through shared memory stand in for NVLink.
            Self::None => Datasheet {
                capability: 0,
                multiprocessors: 1,
                nvlink_gbyte: 10.0,
                pci_gbyte: 63.0,
                teraflops: 0.1,
                memory_gib: 16.0,
                memory_gbyte: 20.0,
                per_node: 1,
                per_rack: 0,
                network: Network::Tcp,
                nic_gbit: 10.0,
            },
        }
    }

    /// Whether the host's NVSwitch can reduce and multicast.
    pub(crate) fn has_nvls(self) -> bool {
        self.datasheet().capability >= 90 && self != Self::Gh200
    }

    pub(crate) fn is_blackwell(self) -> bool {
        self.datasheet().capability >= 100
    }

    /// The GPU that a product name such as `NVIDIA H800 80GB` means. A800 and H800 differ only in their links.
    pub(crate) fn in_name(name: &str) -> Option<Self> {
        let model = |word: &str| match word {
            "a800" => Some(Self::A100),
            "h800" => Some(Self::H100),
            _ => word.parse().ok().filter(|&gpu| gpu != Self::None),
        };
        name.to_ascii_lowercase().split(|letter: char| !letter.is_ascii_alphanumeric()).find_map(model)
    }

    /// Whether a product name of this GPU means its PCIe card, as `H100 PCIe` and `H100 NVL` do.
    #[cfg(feature = "studies")]
    pub(crate) fn is_card_in(self, name: &str) -> bool {
        has_word(name, "pcie") || (has_word(name, "nvl") && matches!(self, Self::H100 | Self::H200))
    }

    /// Whether a product name means this GPU with its usual links.
    #[cfg(feature = "studies")]
    pub(crate) fn is_exactly(self, name: &str) -> bool {
        has_word(name, self.name()) && !self.is_card_in(name)
    }
}

#[cfg(feature = "studies")]
fn has_word(name: &str, word: &str) -> bool {
    name.split(|letter: char| !letter.is_ascii_alphanumeric()).any(|own| own.eq_ignore_ascii_case(word))
}
