//! The settings and choices that collectives and messages both go by.

use std::sync::Arc;

use tutti_plan::{Algorithm, Collective, Strategy, WireFormat};
use tutti_reduce::Factors;
use tutti_settings::{CompressionChoice, CopyChoice, Level, Settings};
use tutti_transport::shm::arena::{SLOT_BYTES, SLOTS_A_RANK};
use tutti_transport::shm::link::CELLS;

use crate::call::Call;
use crate::check::{CheckedCall, RankInfo};
use crate::compression::{self, LEAST_LOSSLESS_BYTES};
use crate::selection::Selection;
use crate::signature::Signature;
use crate::transfer::context::{CallContext, CopyMethod, Format};
use tutti_plan::Choice;

/// Where ranks cannot try methods together, transfers from this size on are read directly.
const DIRECT_FROM_BYTES: usize = 128 << 10;
/// The L2 cache of a large core.
const CORE_CACHE_BYTES: usize = 1 << 20;

/// What a communicator's choices depend on. All but the rank and the log level is the same on every rank.
pub struct Policy {
    pub rank_info: RankInfo,
    pub settings: Arc<Settings>,
    pub selection: Arc<Selection>,
    /// What the tuner is timing.
    pub imposed: Option<Box<(Collective, Choice)>>,
}

impl Policy {
    pub fn new(rank_info: RankInfo, settings: Arc<Settings>, selection: Arc<Selection>) -> Self {
        Self { rank_info, settings, selection, imposed: None }
    }

    pub fn choose(&self, call: &Call, checked: &CheckedCall) -> Choice {
        let (query, order_matters) = checked.query(call);
        if let Some(choice) =
            self.selection.choose_for_int8(&query, compression::coding(call.compression, call.data_type))
        {
            return choice;
        }
        match self.imposed.as_deref() {
            // A rank that knows only its own count can forward no other block, and cannot count the segments.
            _ if call.has_private_counts => Choice { strategy: Strategy::Flat(Algorithm::direct()), segment: None },
            Some((collective, choice)) if *collective == call.collective => choice.clone(),
            _ => self.selection.choose(&query, checked.task.root, order_matters).0,
        }
    }

    /// The format of the call's transfers between hosts.
    pub fn wire_format(&self, call: &Call, checked: &CheckedCall) -> WireFormat {
        let is_wanted_by_setting = self.settings.compression == CompressionChoice::Lossless
            && compression::obstacle(WireFormat::Lossless, call).is_none();
        let is_long = call.has_pairwise_counts() || checked.elements * checked.element_size >= LEAST_LOSSLESS_BYTES;
        match call.compression {
            _ if self.selection.placement.hosts() == 1 => WireFormat::Plain,
            WireFormat::Int8 => WireFormat::Int8,
            WireFormat::Lossless if is_long => WireFormat::Lossless,
            WireFormat::Plain if is_long && is_wanted_by_setting => WireFormat::Lossless,
            _ => WireFormat::Plain,
        }
    }

    /// The method for a transfer of `bytes` that no trial decides.
    fn method(&self, bytes: usize) -> CopyMethod {
        match self.settings.copy {
            CopyChoice::Cached => CopyMethod::Cached,
            CopyChoice::Returned => CopyMethod::Returned,
            CopyChoice::Streamed => CopyMethod::Streamed,
            CopyChoice::Auto if bytes < DIRECT_FROM_BYTES => CopyMethod::Cached,
            _ => CopyMethod::Direct,
        }
    }

    /// A context that only moves `bytes`, in elements of `element_size`.
    pub fn context(&self, element_size: usize, bytes: usize) -> CallContext {
        // Few enough that a rank can send to 64 others within its slots, and that full ones stay in a core's cache.
        let most = if bytes <= SLOT_BYTES { CELLS } else { CELLS / 2 };
        CallContext {
            format: Format::moving(element_size),
            factors: Factors { scale: 0, divisor: 1 },
            input: std::ptr::null(),
            output: std::ptr::null_mut(),
            scratch: std::ptr::null_mut(),
            scratch_stride: 0,
            fingerprint: 0,
            method: self.method(bytes),
            streams_output: false,
            is_large: bytes > CORE_CACHE_BYTES,
            depth: 1 << (SLOTS_A_RANK / self.rank_info.ranks as usize).clamp(2, most).ilog2(),
            is_in_place: false,
            skips_empty: false,
            codecs: None,
            residual: None,
        }
    }

    pub fn log_choice(
        &self,
        call: &Call,
        checked: &CheckedCall,
        signature: Signature,
        strategy: &Strategy,
        segments: usize,
    ) {
        self.warn_of_unused_file(call, checked, strategy);
        if self.settings.log >= Level::Debug && self.rank_info.rank == 0 && self.imposed.is_none() {
            let (query, order_matters) = checked.query(call);
            let ranks = query.ranks;
            let why = match self.wire_format(call, checked) {
                WireFormat::Plain => self.selection.why(&query, checked.task.root, order_matters),
                WireFormat::Lossless => {
                    self.selection.why(&query, checked.task.root, order_matters) + "; lossless between hosts"
                }
                WireFormat::Int8 => "it is the cost model's choice among those that quantise at most twice".into(),
            };
            let cut = format!("{segments} segment{}", if segments == 1 { "" } else { "s" });
            self.settings
                .log(Level::Debug, format_args!("{signature} on {ranks} ranks runs {strategy:#}: {why}; {cut}"));
        }
    }

    /// Says so if the `schedules` setting has files for the call's collective, and the call runs none of them.
    fn warn_of_unused_file(&self, call: &Call, checked: &CheckedCall, strategy: &Strategy) {
        let files = || self.selection.files_for(call.collective);
        let Some(first) = files().next() else { return };
        let is_used = files().any(|file| matches!(strategy, Strategy::Flat(used) if used == file));
        let is_reporter = self.rank_info.rank == 0 && self.rank_info.ranks > 1 && self.imposed.is_none();
        if !is_used && is_reporter && self.selection.tuning.should_warn(call.collective) {
            let (query, order_matters) = checked.query(call);
            let why = self.selection.misfit(first, &query, checked.task.root, order_matters);
            let why = match why {
                Some(why) => why,
                None if call.compression == WireFormat::Int8 => "cannot run a call in int8".into(),
                None => "needs every rank to know all counts".into(),
            };
            let collective = call.collective;
            self.settings.log(Level::Warn, format_args!("{collective} runs {strategy}, since {first} {why}"));
        }
    }
}
