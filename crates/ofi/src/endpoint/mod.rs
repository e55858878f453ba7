//! An endpoint, with all the objects that it needs and shares with no other.

mod events;

use crate::operation::{Buffer, Completion, Region};
use std::collections::HashSet;
use std::ffi::{CStr, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::null_mut;

use crate::abi::*;
use crate::exit;
use crate::library::{local, setting_up};
use crate::offer::Offer;
use crate::strict::{self, Strict};

/// The most operations under way, and so the most completions that the queue must hold.
const OPERATIONS: usize = 4096;
const BATCH: usize = 16;
/// An address of the `shm` provider is this and the name of a file, which starts with the id of its process.
const SHM_SCHEME: &[u8] = b"fi_shm://";

/// An address that has been inserted into an endpoint.
#[derive(Clone, Copy)]
pub struct Peer(u64);

/// The context that the provider holds during one operation.
#[repr(C)]
struct Context {
    scratch: Scratch,
    token: u64,
}

/// A reliable unconnected endpoint. It may make progress only while it is polled, and keeps no order among messages.
///
/// Dropping it ends all its operations, which nothing else does.
pub struct Endpoint {
    offer: Offer,
    fabric: *mut Fabric,
    domain: *mut Domain,
    av: *mut Av,
    cq: *mut Cq,
    /// Null where the provider needs none.
    eq: *mut Eq,
    polls: u32,
    ep: *mut Ep,
    wait: Option<RawFd>,
    mr_mode: c_int,
    regions: HashSet<Region>,
    keys: u64,
    /// All contexts, which are boxes, and those that are not lent.
    contexts: Vec<*mut Context>,
    idle: Vec<*mut Context>,
    strict: Option<Strict>,
    /// The longest message.
    pub message_bytes: usize,
    /// The longest that [`Self::inject`] takes.
    pub inject_bytes: usize,
    /// The bits that a tag may have.
    pub tag_mask: u64,
}

// SAFETY: the domain is this endpoint's own, and allows any one thread at a time.
unsafe impl Send for Endpoint {}

/// # Safety
/// `object` must be null or open, and is not used again.
unsafe fn close<T>(object: *mut T) -> bool {
    // SAFETY: every object starts with a `Fid`.
    object.is_null() || unsafe { ((*(*object.cast::<Fid>()).ops).close)(object.cast()) } == 0
}

impl Endpoint {
    /// Opens an endpoint. If `is_strict`, it is made as demanding as hardware can be.
    pub fn open(offer: &Offer, is_strict: bool) -> io::Result<Self> {
        let _pass = exit::enter_or_fail()?;
        // SAFETY: the description is the library's, with all its attributes, and the copy is this endpoint's own.
        unsafe {
            let offer = offer.try_clone()?;
            let info = &mut *offer.info;
            let strict = is_strict.then(|| Strict::impose(info, offer.core() != offer.provider));
            let limit = |own: usize, strict| if is_strict { own.min(strict) } else { own };
            let mut endpoint = Self {
                fabric: null_mut(),
                domain: null_mut(),
                av: null_mut(),
                cq: null_mut(),
                eq: null_mut(),
                polls: 0,
                ep: null_mut(),
                wait: None,
                mr_mode: (*info.domain_attr).mr_mode | if is_strict { strict::MR_MODE } else { 0 },
                regions: HashSet::new(),
                keys: 0,
                contexts: Vec::new(),
                idle: Vec::new(),
                strict,
                message_bytes: limit((*info.ep_attr).max_msg_size, strict::MESSAGE_BYTES),
                inject_bytes: limit((*info.tx_attr).inject_size, strict::INJECT_BYTES),
                tag_mask: u64::MAX >> ((*info.ep_attr).mem_tag_format.leading_zeros() % u64::BITS),
                offer,
            };
            setting_up(|| endpoint.assemble()).map(|()| endpoint)
        }
    }

    fn assemble(&mut self) -> io::Result<()> {
        let library = self.offer.library;
        let info = self.offer.info;
        let none = null_mut();
        // SAFETY: each object is used only once the call that makes it has succeeded. All zeros are the defaults of
        // the attributes.
        unsafe {
            library.check((library.fabric)((*info).fabric_attr, &mut self.fabric, none), "open the fabric")?;
            library.check(((*(*self.fabric).ops).domain)(self.fabric, info, &mut self.domain, none), "open the NIC")?;
            let domain = self.domain;
            let makes = &*(*self.domain).ops;
            let mut table: Roomy<AvAttr> = std::mem::zeroed();
            table[0].r#type = (*(*info).domain_attr).av_type;
            library.check((makes.av_open)(domain, table.as_mut_ptr(), &mut self.av, none), "open an address vector")?;

            let mut open_queue = |wait_obj| {
                let mut queue: Roomy<CqAttr> = std::mem::zeroed();
                (queue[0].size, queue[0].format, queue[0].wait_obj) = (OPERATIONS, FI_CQ_FORMAT_MSG, wait_obj);
                (makes.cq_open)(domain, queue.as_mut_ptr(), &mut self.cq, none)
            };
            let can_wait = open_queue(FI_WAIT_FD) == 0;
            library.check(if can_wait { 0 } else { open_queue(FI_WAIT_NONE) }, "open a completion queue")?;

            library.check((makes.endpoint)(domain, info, &mut self.ep, none), "open an endpoint")?;
            let ep = self.ep.cast();
            let does = &*(*self.ep).fid.ops;
            library.check((does.bind)(ep, self.av.cast(), 0), "bind an address vector")?;
            library.check((does.bind)(ep, self.cq.cast(), FI_SEND | FI_RECV), "bind a completion queue")?;
            // The test mode imposes this too, so that it runs without the hardware.
            if self.offer.core() == "efa" || self.strict.is_some() {
                self.bind_event_queue()?;
                // Otherwise each endpoint keeps a file in /dev/shm, which a kill leaves behind. Not all know the
                // option.
                let option = FI_OPT_SHARED_MEMORY_PERMITTED;
                let no = false;
                ((*(*self.ep).ops).setopt)(ep, FI_OPT_ENDPOINT, option, (&raw const no).cast(), size_of_val(&no));
            }
            library.check((does.control)(ep, FI_ENABLE, none), "enable an endpoint")?;
            let mut wait: RawFd = -1;
            if can_wait && ((*(*self.cq).fid.ops).control)(self.cq.cast(), FI_GETWAIT, (&raw mut wait).cast()) == 0 {
                self.wait = Some(wait);
            }
        }
        Ok(())
    }

    /// What it was opened from.
    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// What other endpoints insert to reach this one. Zeros may be added to it.
    pub fn address(&self) -> io::Result<Vec<u8>> {
        let _pass = exit::enter_or_fail()?;
        let mut address = vec![0; Self::ADDRESS_BYTES];
        let mut len = Self::ADDRESS_BYTES;
        // SAFETY: it writes at most `len` bytes.
        let status = unsafe { ((*(*self.ep).cm).getname)(self.ep, address.as_mut_ptr(), &mut len) };
        address.truncate(len);
        self.offer.library.check(status, "name an endpoint").map(|()| address)
    }

    /// Removes the file that the `shm` provider keeps until the endpoint is closed. No new peer can then reach it.
    pub fn unlink(&self) {
        let address = self.address().unwrap_or_default();
        let name = address.strip_prefix(SHM_SCHEME).and_then(|name| CStr::from_bytes_until_nul(name).ok());
        // SAFETY: it is a C string.
        name.inspect(|name| _ = unsafe { libc::shm_unlink(name.as_ptr()) });
    }

    /// The longest address.
    pub const ADDRESS_BYTES: usize = 256;

    /// Makes another endpoint's address usable.
    pub fn insert(&mut self, address: &[u8]) -> io::Result<Peer> {
        let _pass = exit::enter_or_fail()?;
        // The `shm` provider of 2.6 crashes on a long reply to an endpoint that it knows to be in the same process.
        // Under another spelling of the file's name it maps that one like any other.
        let own = [SHM_SCHEME, format!("{}:", std::process::id()).as_bytes()].concat();
        let respelled = address.starts_with(&own).then(|| [SHM_SCHEME, b"/", &address[SHM_SCHEME.len()..]].concat());
        let address = respelled.as_deref().unwrap_or(address);
        // The provider goes by its own idea of the length, which for a string ends at a zero.
        let mut padded = [0; Self::ADDRESS_BYTES + 1];
        let mut peer = FI_ADDR_UNSPEC;
        padded.iter_mut().zip(address).take(Self::ADDRESS_BYTES).for_each(|(to, from)| *to = *from);
        // SAFETY: it reads one address and writes one handle.
        match unsafe { ((*(*self.av).ops).insert)(self.av, padded.as_ptr(), 1, &mut peer, 0, null_mut()) } {
            1 => Ok(Peer(peer)),
            status => Err(self.offer.library.error(if status < 0 { -status } else { libc::EINVAL }, "add an address")),
        }
    }

    /// Registers memory for sending, and for receiving if it `is_written`, where the provider wants that. The
    /// `verbs` provider then lets any endpoint that guesses its key read and write it. All errors are [`LOCAL`](crate::LOCAL).
    ///
    /// # Safety
    /// The memory must stay mapped until the region is released or the endpoint dropped.
    pub unsafe fn register(&mut self, data: *mut u8, len: usize, is_written: bool) -> io::Result<Region> {
        let _pass = exit::enter_or_fail()?;
        if self.mr_mode & FI_MR_LOCAL == 0 {
            return Ok(Region::default());
        }
        let library = self.offer.library;
        let access = if is_written { FI_SEND | FI_RECV } else { FI_SEND };
        // Unique even where the provider is to choose, since a layer may pass it to one below that does not.
        self.keys += 1;
        let purpose = "register memory, of which `ulimit -l` may allow too little";
        let mut mr = null_mut();
        let check = |status, purpose| library.check(status, purpose).map_err(local);
        check(self.strict.as_ref().map_or(0, |_| strict::pinning()), purpose)?;
        // SAFETY: the caller vouches for the memory, and the region is used only once it has been made.
        unsafe {
            let register = (*(*self.domain).mr).reg;
            check(register(self.domain, data, len, access, 0, self.keys, 0, &mut mr, null_mut()), purpose)?;
            let region = Region(mr.expose_provenance());
            self.regions.insert(region);
            if self.mr_mode & FI_MR_ENDPOINT != 0 {
                let does = &*(*mr).fid.ops;
                check((does.bind)(mr.cast(), self.ep.cast(), 0), "bind a region")?;
                check((does.control)(mr.cast(), FI_ENABLE, null_mut()), "enable a region")?;
            }
            self.strict.iter_mut().for_each(|it| it.registered(region, data.addr()..data.addr() + len, access));
            Ok(region)
        }
    }

    /// # Safety
    /// No operation may be using the region, or use it later.
    pub unsafe fn release(&mut self, region: Region) {
        let Some(_pass) = exit::enter() else { return };
        if self.regions.remove(&region) {
            self.strict.iter_mut().for_each(|strict| strict.released(region));
            // SAFETY: it was open.
            unsafe { close(region.mr()) };
        }
    }

    /// Whether an operation was started. If not, it is to be tried again after a poll.
    #[inline]
    fn verdict(&self, status: isize, purpose: &str) -> io::Result<bool> {
        match status as c_int {
            status if status == -FI_EAGAIN => Ok(false),
            status => self.offer.library.check(status, purpose).map(|()| true),
        }
    }

    /// Lends a context to `operation`, which also gets the buffer's descriptor.
    ///
    /// # Safety
    /// `buffer` must stay valid until the operation has completed, or the endpoint has been dropped.
    #[inline]
    unsafe fn start(
        &mut self,
        buffer: Buffer,
        access: u64,
        token: u64,
        operation: impl FnOnce(Opaque, Opaque) -> isize,
    ) -> io::Result<bool> {
        let Some(_pass) = exit::enter() else { return Ok(false) };
        if self.idle.is_empty() && self.contexts.len() < OPERATIONS {
            let context = Context { scratch: Scratch { internal: [0; 8] }, token };
            self.contexts.push(Box::into_raw(Box::new(context)));
            self.idle.extend(self.contexts.last());
        }
        let Some(&context) = self.idle.last() else { return Ok(false) };
        // SAFETY: an idle context is ours, and the caller vouches for the region.
        let descriptor = unsafe {
            (*context).token = token;
            if let Some(strict) = &mut self.strict {
                strict.admit(buffer, access)?;
                strict.occupy(&mut (*context).scratch, buffer.region);
                if strict.refuses() {
                    return Ok(false);
                }
            }
            buffer.region.mr().as_ref().map_or(null_mut(), |mr| mr.mem_desc)
        };
        let purpose = if access == FI_SEND { "send" } else { "receive" };
        let is_started = self.verdict(operation(descriptor, context.cast()), purpose)?;
        self.idle.truncate(self.idle.len() - usize::from(is_started));
        Ok(is_started)
    }

    /// Sends a short message that has no tag and no completion. Returns false if it is to be tried again after a poll.
    #[inline]
    pub fn inject(&mut self, bytes: &[u8], to: Peer) -> io::Result<bool> {
        let Some(_pass) = exit::enter() else { return Ok(false) };
        assert!(bytes.len() <= self.inject_bytes);
        if self.strict.as_mut().is_some_and(Strict::refuses) {
            return Ok(false);
        }
        // SAFETY: the provider has copied the bytes when it returns.
        self.verdict(unsafe { ((*(*self.ep).msg).inject)(self.ep, bytes.as_ptr(), bytes.len(), to.0) }, "send")
    }

    /// Starts to send. Returns false if it is to be tried again after a poll.
    ///
    /// # Safety
    /// The buffer must be within a region of this endpoint's, and stay as it is until the completion or the endpoint's
    /// end.
    #[inline]
    pub unsafe fn send(&mut self, buffer: Buffer, to: Peer, tag: Option<u64>, token: u64) -> io::Result<bool> {
        let ep = self.ep;
        let Buffer { data, len, .. } = buffer;
        // SAFETY: passed on from the caller.
        unsafe {
            self.start(buffer, FI_SEND, token, |descriptor, context| match tag {
                None => ((*(*ep).msg).send)(ep, data, len, descriptor, to.0, context),
                Some(tag) => ((*(*ep).tagged).send)(ep, data, len, descriptor, to.0, tag, context),
            })
        }
    }

    /// Starts to receive from anybody. Returns false if it is to be tried again after a poll.
    ///
    /// # Safety
    /// As for [`Self::send`], and nothing else may use the buffer meanwhile.
    #[inline]
    pub unsafe fn receive(&mut self, buffer: Buffer, tag: Option<u64>, token: u64) -> io::Result<bool> {
        let ep = self.ep;
        let Buffer { data, len, .. } = buffer;
        // SAFETY: passed on from the caller.
        unsafe {
            self.start(buffer, FI_RECV, token, |descriptor, context| match tag {
                None => ((*(*ep).msg).recv)(ep, data, len, descriptor, FI_ADDR_UNSPEC, context),
                Some(tag) => ((*(*ep).tagged).recv)(ep, data, len, descriptor, FI_ADDR_UNSPEC, tag, 0, context),
            })
        }
    }

    /// Lets the provider work, and adds some of the operations that have ended to `completions`.
    #[inline]
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> io::Result<()> {
        let Some(_pass) = exit::enter() else { return Ok(()) };
        let mut entries = [const { MaybeUninit::<CqEntry>::uninit() }; BATCH];
        let first = completions.len();
        // SAFETY: the queue writes as many entries as it says, and their contexts are those that were lent.
        unsafe {
            match ((*(*self.cq).ops).read)(self.cq, entries.as_mut_ptr().cast(), BATCH) as c_int {
                count @ 0.. => {
                    let entries = entries[..count as usize].assume_init_ref();
                    completions.extend(entries.iter().filter_map(|it| self.finish(it.op_context, Ok(it.len))));
                }
                status if status == -FI_EAGAIN => {}
                status if status == -FI_EAVAIL => {
                    let mut failure: Roomy<CqError> = std::mem::zeroed();
                    if ((*(*self.cq).ops).readerr)(self.cq, failure.as_mut_ptr(), 0) > 0 {
                        let error = self.offer.library.error(failure[0].err.saturating_abs(), "finish a transfer");
                        completions.extend(self.finish(failure[0].op_context, Err(error)));
                    }
                }
                status => return Err(self.offer.library.error(-status, "read its completion queue")),
            }
        }
        completions.extend(self.poll_events());
        self.strict.iter_mut().for_each(|strict| strict.shuffle(completions, first));
        Ok(())
    }

    /// # Safety
    /// `context` must be as the queue gave it.
    #[inline]
    unsafe fn finish(&mut self, context: Opaque, outcome: io::Result<usize>) -> Option<Completion> {
        let context = context.cast::<Context>();
        // An injected message that fails has no context, and providers differ in what they put there.
        if outcome.is_err() && (!self.contexts.contains(&context) || self.idle.contains(&context)) {
            return Some(Completion { token: Completion::UNKNOWN, outcome });
        }
        // SAFETY: the provider has given it back.
        let Context { scratch, token } = unsafe { context.as_mut() }?;
        self.idle.push(context);
        let outcome = self.strict.as_ref().map_or(Ok(()), |strict| strict.vacate(scratch)).and(outcome);
        Some(Completion { token: *token, outcome })
    }

    /// The file descriptor that becomes readable when the endpoint needs a poll. Wait on it only after
    /// [`Self::may_sleep`] has returned true. Not all providers have one.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.wait
    }

    /// Whether the endpoint needs no poll now, as far as the provider tells.
    pub fn may_sleep(&mut self) -> bool {
        let Some(_pass) = exit::enter() else { return true };
        let mut queue = self.cq.cast();
        // SAFETY: it reads one pointer.
        let is_busy =
            self.wait.is_some() && unsafe { ((*(*self.fabric).ops).trywait)(self.fabric, &mut queue, 1) } != 0;
        !(is_busy || self.strict.as_ref().is_some_and(Strict::holds_completions))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let Some(_pass) = exit::enter() else { return };
        // SAFETY: each object is closed once, after those that use it, and contexts are freed only if the provider has
        // let go of them.
        unsafe {
            // Operations hold on to their regions, but an endpoint does not close while regions are bound to it.
            if self.mr_mode & FI_MR_ENDPOINT != 0 {
                self.regions.retain(|region| !close(region.mr()));
            }
            let is_closed = close(self.ep);
            self.regions.iter().for_each(|region| _ = close(region.mr()));
            _ = [close(self.cq), close(self.av), close(self.domain), close(self.eq), close(self.fabric)];
            self.contexts.iter().filter(|_| is_closed).for_each(|&context| drop(Box::from_raw(context)));
        }
    }
}

impl Region {
    fn mr(self) -> *mut Mr {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}
