//! The settings. A new one is one more entry in the list below.

use std::path::PathBuf;
use std::time::Duration;

use tutti_reduce::Isa;

use crate::syntax::{Address, Choice, Flag, Kernels, Names, Number, Optional, Paths, Refusal, Seconds, Syntax, Text};
use crate::{
    Algorithms, CompressionChoice, CopyChoice, GpuWait, HostAlgorithms, Level, LevelChoice, NetworkAlgorithms, Origin,
    PeerDistance, Protocols, Secret, Segments, TableChoice, Transports, WaitChoice,
};

/// A setting with its type erased.
pub(crate) struct Declaration {
    pub name: &'static str,
    /// The lines of its doc comment.
    pub help: &'static [&'static str],
    /// Its value may appear in no file and no message.
    pub confidential: bool,
    pub allowed: fn() -> String,
    pub assign: fn(&mut Settings, &str) -> Result<(), Refusal>,
    pub show: fn(&Settings) -> String,
}

macro_rules! declare {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty as $syntax:ty = $default:expr;)+) => {
        /// The value of every setting.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $help])+ pub $name: $type,)+
            /// Where each value came from, in the order of `DECLARATIONS`.
            pub(crate) origins: Vec<Origin>,
            /// The user's folder of tuning tables, once the environment has been read.
            pub(crate) table_folder: Option<PathBuf>,
        }

        impl Default for Settings {
            /// The defaults alone, whatever the environment says.
            fn default() -> Self {
                Self { $($name: $default,)+ origins: vec![Origin::Default; DECLARATIONS.len()], table_folder: None }
            }
        }

        pub(crate) const DECLARATIONS: &[Declaration] = &[$(Declaration {
            name: stringify!($name),
            help: &[$($help),+],
            confidential: <$syntax>::CONFIDENTIAL,
            allowed: <$syntax>::allowed,
            assign: |settings, text| <$syntax>::parse(text).map(|value| settings.$name = value),
            show: |settings| <$syntax>::show(&settings.$name),
        }),+];
    };
}

declare! {
    /// This process's place in the job, from 0. `tutti run` sets it.
    rank: Option<u32> as Optional<Number<0>> = None;

    /// How many ranks the job has. `tutti run` sets it.
    world_size: Option<u32> as Optional<Number<1>> = None;

    /// Where rank 0 listens while the job starts. With a `secret` it lets a job span hosts, whatever started it.
    rendezvous: Option<String> as Optional<Address> = None;

    /// What a process must know to join the job. `tutti run` makes a fresh one. It is never printed or logged, and a
    /// file may not hold it.
    secret: Option<Secret> as Optional<Secret> = None;

    /// Whether all that crosses hosts is [encrypted](clusters.md#encryption). It needs a `secret`, and does not go with
    /// libfabric. All ranks must agree.
    encryption: bool as Flag = false;

    /// The network interfaces, by name or by address, that carry traffic between hosts. Each is a rail, and large
    /// messages are striped over all of them; all hosts list the same networks in the same order. Without it a rank
    /// takes the one by which it met the others, or a [nearer one](topology.md#the-default-rail).
    interfaces: Vec<String> as Names = Vec::new();

    /// How many sets of listeners and scratch memory a rank has. Successive splits of a communicator take successive
    /// endpoints, and communicators on different endpoints share no lock. All ranks must agree.
    endpoints: u32 as Number<1> = 1;

    /// The transports that may be used: `shm` within a host, and `tcp` or [`ofi`](libfabric.md) between hosts. Of
    /// those two, `ofi` is taken only without `tcp`, or with an `ofi_provider`. Without `shm`, every rank is a host of
    /// its own. All ranks must agree.
    transports: Transports as Transports = Transports::ALL;

    /// The libfabric provider, such as `verbs`, `efa`, `cxi` or `tcp`. Naming one forces `ofi` between hosts, if
    /// `transports` allows that. All ranks must agree.
    ofi_provider: Option<String> as Optional<Text> = None;

    /// How many of a fabric's NICs a rank stripes large messages over. It takes the fastest, and of those the nearest.
    /// All ranks must agree.
    ofi_rails: u32 as Number<1> = 1;

    /// The fabric's NICs that a rank stripes over, as `tutti doctor` names them, in place of the nearest. All hosts
    /// list the same networks in the same order. The `tcp` provider goes by `interfaces` instead.
    ofi_nics: Vec<String> as Names = Vec::new();

    /// The fabric's NICs that a rank passes over, as if its host had none of that name. `ofi_nics` outranks this.
    ofi_exclude: Vec<String> as Names = Vec::new();

    /// Whether libfabric moves long copies straight between the callers' buffers, which are then registered.
    /// Otherwise everything passes through memory of Tutti's own. Without it, only the `shm` provider does:
    /// a NIC may open a registered buffer to whoever can reach it.
    ofi_direct: Option<bool> as Optional<Flag> = None;

    /// The libfabric to load. Without it, the system's `libfabric.so.1`.
    ofi_library: Option<String> as Optional<Text> = None;

    /// A slow [test mode](libfabric.md#tests) that makes any provider as demanding as hardware. All ranks must agree.
    ofi_strict: bool as Flag = false;

    /// Ranks with different values are treated as being on different hosts.
    host_id: Option<String> as Optional<Text> = None;

    /// An NCCL topology file, such as clouds ship, to [lay over](topology.md#nccls-topology-files) what is detected.
    /// Without it, `/var/run/nvidia-topologyd/virtualTopology.xml` if that exists.
    topology_file: Option<String> as Optional<Text> = None;

    /// The directory whose `sys` and `proc` describe this machine, if that is not `/`.
    sysroot: Option<String> as Optional<Text> = None;

    /// The libpmix to load under `mpirun` and `srun --mpi=pmix`. Without it, Tutti takes the one that the process has
    /// already loaded, then `mpirun`'s own, then the system's `libpmix.so.2`.
    pmix_library: Option<String> as Optional<Text> = None;

    /// Whether PyTorch gets Tutti where it asks for Gloo, for [programs](python.md#in-place-of-gloo) that accept no
    /// other name. It is read when PyTorch is imported.
    as_gloo: bool as Flag = false;

    /// How long a call or start-up may go without progress before it fails. A value of `1e9` or more stands for no
    /// timeout, and is the default behind [NCCL's API](nccl.md#errors), [MPI's](mpi.md#errors-and-long-waits) and JAX.
    timeout: Duration as Seconds = Duration::from_secs(600);

    /// Takes the place of `timeout` while a communicator starts. In front of an MPI it is 20 s unless it is set.
    start_timeout: Option<Duration> as Optional<Seconds> = None;

    /// How long a call waits before a warning names the ranks that hold it up, and [where they are](operating.md#a-stuck-rank).
    /// The warning is repeated each time that the wait has doubled, up to half the timeout. A start-up gets one only
    /// where there is no timeout.
    stall_warning: Duration as Seconds = Duration::from_secs(60);

    /// How much is written to standard error. From `info` on, the library says what it chose and why.
    log: Level as Choice<Level> = Level::Warn;

    /// A file to which every rank adds its calls, as a [trace](operating.md#a-trace) that Perfetto opens. It is made if it
    /// does not exist.
    trace: Option<String> as Optional<Text> = None;

    /// A file name such as `tutti.prom`. Rank 3 then keeps its [metrics](operating.md#metrics) in `tutti.3.prom`, in
    /// Prometheus's text format.
    metrics: Option<String> as Optional<Text> = None;

    /// How many collectives a communicator leaves to the [MPI](mpi.md) before Tutti sets it up and takes them.
    /// `MPI_COMM_WORLD` leaves none. All ranks must agree.
    mpi_warmup: u32 as Number<0> = 15;

    /// A file in which rank 0 [reports](mpi.md#the-report), at `MPI_Finalize`, which of its collectives Tutti took.
    mpi_report: Option<String> as Optional<Text> = None;

    /// [Schedule files](schedules.md), in Tutti's format or MSCCL's. A call in host memory runs the first that is for
    /// its collective, number of ranks and root, whatever `algorithm` and the table say. Only rank 0's value counts,
    /// since the others get the files from it.
    schedules: Vec<String> as Paths = Vec::new();

    /// Forces algorithms in place of the cost model's choice. A bare name, such as `ring`, holds for every collective
    /// that the algorithm supports. Pairs, such as `allreduce:ring,broadcast:chain`, hold for one collective each and
    /// outrank a bare name. A forced algorithm runs flat, among all ranks wherever they are, and so outranks
    /// `hierarchy`, `network_algorithm` and `host_algorithm`. All ranks must agree.
    algorithm: Algorithms as Algorithms = Algorithms::default();

    /// Whether collectives across hosts run in [stages](hierarchy.md), within hosts and between them. Otherwise they
    /// run flat. All ranks must agree.
    hierarchy: bool as Flag = true;

    /// The [levels within a host](topology.md#levels-within-a-host) that ranks have if they are bound. `auto` uses NUMA
    /// nodes and L3 caches where `tutti tune` found them faster, `numa` uses nodes for every call, and `l3` both. All
    /// ranks must agree.
    levels: LevelChoice as Choice<LevelChoice> = LevelChoice::Auto;

    /// Forces the algorithm between hosts, spelled as for `algorithm`. It also holds for a flat schedule that crosses
    /// hosts. All ranks must agree.
    network_algorithm: NetworkAlgorithms as NetworkAlgorithms = Algorithms::default();

    /// Forces the algorithm within each host of a hierarchy, spelled as for `algorithm`. It takes every stage there
    /// that it can run, and the cost model fills the others. A communicator on one host ignores this, unless
    /// `levels` gives it stages. All ranks must agree.
    host_algorithm: HostAlgorithms as HostAlgorithms = Algorithms::default();

    /// How many bytes of a call's larger buffer pass through its schedule at a time. A bare size holds for every
    /// collective but alltoallv, and pairs, such as `allreduce:1M`, outrank it. A segment has at least one element of
    /// each chunk, and no more than fits the 2 MiB of scratch memory. All ranks must agree.
    segment: Segments as Segments = Segments::default();

    /// The [tuning table](tuning.md), which outranks the cost model and yields to the settings above. `auto` takes the
    /// one for this kind of machine in `tutti/tables` under `XDG_DATA_HOME` or `~/.local/share`, if there is one. Only
    /// rank 0's value counts, since the others get the table from it.
    table: TableChoice as TableChoice = TableChoice::Auto;

    /// Whether floats are [reduced in rank order](tuning.md#reproducible-results), so that the same inputs on the same
    /// ranks give the same bits whatever the size, placement, transport or table, in host and GPU memory alike. It
    /// outranks every setting and rule that asks for another order. All ranks must agree.
    reproducible: bool as Flag = false;

    /// `lossless` [compresses](compression.md) the floats that collectives in host memory send between hosts. No result
    /// changes. Int8 changes results, so only a call can ask for it. All ranks must agree.
    compression: CompressionChoice as Choice<CompressionChoice> = CompressionChoice::Off;

    /// How large messages cross between ranks: `cached` through shared slots with ordinary stores, `returned` the same
    /// with the reader writing to each cache line that it has read, `streamed` through shared slots with non-temporal
    /// stores, `direct` by the receiver reading the sender's buffer where that is possible, or `auto` by whichever
    /// measures fastest. Sends and receives take `returned` for `cached`. All ranks must agree.
    copy: CopyChoice as Choice<CopyChoice> = CopyChoice::Auto;

    /// Whether a rank may read another process's buffer with `process_vm_readv`, where the kernel permits that.
    single_copy: bool as Flag = true;

    /// The instruction set of the reduction kernels. `auto` takes the widest that the processor has; naming one that
    /// it lacks is an error.
    kernels: Option<Isa> as Kernels = None;

    /// How a rank waits before it sleeps: `spin` keeps its CPU, `yield` offers it to others, and `auto` yields only
    /// when ranks outnumber CPUs.
    wait: WaitChoice as Choice<WaitChoice> = WaitChoice::Auto;

    /// Forces algorithms on calls in [GPU](gpus.md) memory, spelled as for `algorithm`. All ranks must agree.
    gpu_algorithm: Algorithms as Algorithms = Algorithms::default();

    /// The protocols among which the cost model chooses, such as `ll+simple` or `allreduce:ll128`. Sends and receives
    /// go by the value for `alltoall`. Links that cannot use any of them use `simple`. All ranks must agree.
    gpu_protocol: Protocols as Protocols = Protocols::default();

    /// How a GPU waits for other ranks: `spin` in the kernel, or at a `gate` in the stream. `auto` takes gates where
    /// two processes share a GPU, since they take turns on it; under MPS `spin` is faster. All ranks must agree.
    gpu_wait: GpuWait as Choice<GpuWait> = GpuWait::Auto;

    /// Whether this rank and the others of its host may reach each other's GPU memory. Otherwise their data crosses
    /// through host memory.
    gpu_peer_access: bool as Flag = true;

    /// How far away a GPU may be for that, by the names of `NCCL_P2P_LEVEL`. `auto` is NCCL's rule: `pxb`, which
    /// stops short of a host bridge, or `sys` for up to two GPUs under an AMD processor.
    gpu_peer_distance: PeerDistance as Choice<PeerDistance> = PeerDistance::Auto;

    /// The most thread blocks that a call may use. Without it: 32 on a GPU that a rank has to itself, 8 if all data
    /// crosses host memory, and otherwise a share of the whole GPU. Where ranks differ, the least holds.
    gpu_channels: Option<u32> as Optional<Number<1>> = None;

    /// The most MiB of GPU memory that a rank takes for the slots and scratch of [each communicator](gpus.md#memory).
    /// All ranks must agree.
    gpu_memory: u32 as Number<1> = 768;

    /// How long a GPU call that has failed [holds its stream](gpus.md#faults) for a program that does not ask about
    /// the failure. After that the CUDA context fails. The default outlasts PyTorch's watchdog.
    gpu_grace: Duration as Seconds = Duration::from_secs(120);

    /// The NVRTC that compiles the GPU kernel. Without it, Tutti takes the first that suits the driver and the GPU: one
    /// that the process has loaded, the system's, that in `CUDA_HOME` or `/usr/local/cuda`, or one that pip installed.
    nvrtc_library: Option<String> as Optional<Text> = None;

    /// The directory that keeps the compiled GPU kernel. Without it, `tutti` in `XDG_CACHE_HOME` or `~/.cache`.
    kernel_cache: Option<String> as Optional<Text> = None;
}

impl Declaration {
    pub fn variable(&self) -> String {
        format!("TUTTI_{}", self.name.to_ascii_uppercase())
    }
}
