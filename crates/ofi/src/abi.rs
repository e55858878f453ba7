//! Libfabric's structures and constants, as version 1.17 of its API has them.
//!
//! Later versions only add fields at the end. A structure that the library allocates is declared up to the last field
//! that is used.

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)+) => {
        $(pub const $name: $type = $value;)+

        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),+];
    };
}

macro_rules! structures {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty,)+ })+) => {
        $(
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)+
            }
        )+

        /// Each field's structure, name, offset and size.
        #[cfg(test)]
        const FIELDS: &[(&str, &str, usize, usize)] =
            &[$($(($c_name, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)+)+];
    };
}

pub const API_VERSION: u32 = 1 << 16 | 17;

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_TAGGED: u64 = 1 << 3;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_SOURCE: u64 = 1 << 57;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_BUS_PCI: c_int = 1;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_OPT_ENDPOINT: c_int = 0;
    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_EAVAIL: c_int = 259;
}

/// From version 1.19 on.
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;

/// A pointer or a function that is never followed.
pub type Unused = *mut c_void;
/// A descriptor or a context.
pub type Opaque = *mut c_void;
/// A structure that is allocated here, and then zeros for the fields of later versions.
pub type Roomy<T> = [T; 2];

structures! {
    Info = "fi_info" {
        next: *mut Info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Unused,
        dest_addr: Unused,
        handle: Unused,
        tx_attr: *mut TxAttr,
        rx_attr: Unused,
        ep_attr: *mut EpAttr,
        domain_attr: *mut DomainAttr,
        fabric_attr: *mut FabricAttr,
        nic: *mut Nic,
    }
    TxAttr = "fi_tx_attr" {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
    }
    EpAttr = "fi_ep_attr" {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
    }
    DomainAttr = "fi_domain_attr" {
        domain: Unused,
        name: *mut c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
    }
    FabricAttr = "fi_fabric_attr" {
        fabric: Unused,
        name: *mut c_char,
        prov_name: *mut c_char,
    }
    Nic = "fid_nic" {
        fid: Fid,
        device_attr: Unused,
        bus_attr: *mut BusAttr,
    }
    BusAttr = "fi_bus_attr" {
        bus_type: c_int,
        attr: PciAttr,
    }
    PciAttr = "fi_pci_attr" {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }
    Fid = "fid" {
        fclass: usize,
        context: Unused,
        ops: *mut FidOps,
    }
    FidOps = "fi_ops" {
        size: usize,
        close: unsafe extern "C" fn(*mut Fid) -> c_int,
        bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
    }
    Fabric = "fid_fabric" {
        fid: Fid,
        ops: *mut FabricOps,
    }
    FabricOps = "fi_ops_fabric" {
        size: usize,
        domain: unsafe extern "C" fn(*mut Fabric, *mut Info, *mut *mut Domain, Opaque) -> c_int,
        passive_ep: Unused,
        eq_open: unsafe extern "C" fn(*mut Fabric, *mut EqAttr, *mut *mut Eq, Opaque) -> c_int,
        wait_open: Unused,
        trywait: unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, c_int) -> c_int,
    }
    Domain = "fid_domain" {
        fid: Fid,
        ops: *mut DomainOps,
        mr: *mut MrOps,
    }
    DomainOps = "fi_ops_domain" {
        size: usize,
        av_open: unsafe extern "C" fn(*mut Domain, *mut AvAttr, *mut *mut Av, Opaque) -> c_int,
        cq_open: unsafe extern "C" fn(*mut Domain, *mut CqAttr, *mut *mut Cq, Opaque) -> c_int,
        endpoint: unsafe extern "C" fn(*mut Domain, *mut Info, *mut *mut Ep, Opaque) -> c_int,
    }
    MrOps = "fi_ops_mr" {
        size: usize,
        reg: unsafe extern "C" fn(*mut Domain, *const u8, usize, u64, u64, u64, u64, *mut *mut Mr, Opaque) -> c_int,
    }
    Mr = "fid_mr" {
        fid: Fid,
        mem_desc: Opaque,
        key: u64,
    }
    AvAttr = "fi_av_attr" {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: Unused,
        map_addr: Unused,
        flags: u64,
    }
    Av = "fid_av" {
        fid: Fid,
        ops: *mut AvOps,
    }
    AvOps = "fi_ops_av" {
        size: usize,
        insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, Opaque) -> c_int,
    }
    CqAttr = "fi_cq_attr" {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: Unused,
    }
    Cq = "fid_cq" {
        fid: Fid,
        ops: *mut CqOps,
    }
    CqOps = "fi_ops_cq" {
        size: usize,
        read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
    }
    CqEntry = "fi_cq_msg_entry" {
        op_context: Opaque,
        flags: u64,
        len: usize,
    }
    CqError = "fi_cq_err_entry" {
        op_context: Opaque,
        flags: u64,
        len: usize,
        buf: Unused,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: Unused,
        err_data_size: usize,
    }
    EqAttr = "fi_eq_attr" {
        size: usize,
        flags: u64,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_set: Unused,
    }
    Eq = "fid_eq" {
        fid: Fid,
        ops: *mut EqOps,
    }
    EqOps = "fi_ops_eq" {
        size: usize,
        read: Unused,
        readerr: unsafe extern "C" fn(*mut Eq, *mut EqError, u64) -> isize,
    }
    EqError = "fi_eq_err_entry" {
        fid: Unused,
        context: Opaque,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: Unused,
        err_data_size: usize,
    }
    Ep = "fid_ep" {
        fid: Fid,
        ops: *mut EpOps,
        cm: *mut CmOps,
        msg: *mut MsgOps,
        rma: Unused,
        tagged: *mut TaggedOps,
    }
    EpOps = "fi_ops_ep" {
        size: usize,
        cancel: Unused,
        getopt: Unused,
        setopt: unsafe extern "C" fn(*mut Fid, c_int, c_int, *const c_void, usize) -> c_int,
    }
    CmOps = "fi_ops_cm" {
        size: usize,
        setname: Unused,
        getname: unsafe extern "C" fn(*mut Ep, *mut u8, *mut usize) -> c_int,
    }
    MsgOps = "fi_ops_msg" {
        size: usize,
        recv: unsafe extern "C" fn(*mut Ep, *mut u8, usize, Opaque, u64, Opaque) -> isize,
        recvv: Unused,
        recvmsg: Unused,
        send: unsafe extern "C" fn(*mut Ep, *const u8, usize, Opaque, u64, Opaque) -> isize,
        sendv: Unused,
        sendmsg: Unused,
        inject: unsafe extern "C" fn(*mut Ep, *const u8, usize, u64) -> isize,
    }
    TaggedOps = "fi_ops_tagged" {
        size: usize,
        recv: unsafe extern "C" fn(*mut Ep, *mut u8, usize, Opaque, u64, u64, u64, Opaque) -> isize,
        recvv: Unused,
        recvmsg: Unused,
        send: unsafe extern "C" fn(*mut Ep, *const u8, usize, Opaque, u64, u64, Opaque) -> isize,
    }
    Scratch = "fi_context2" {
        internal: [usize; 8],
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    /// What the C compiler says against `claims`, if anything. `CPATH` can point it to other headers.
    fn objection(claims: impl Iterator<Item = String>) -> Option<String> {
        let headers = ["fi_cm", "fi_errno", "fi_tagged"].map(|name| format!("#include <rdma/{name}.h>\n")).concat();
        let source =
            headers + &String::from_iter(claims.map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-w", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
    }

    #[test]
    fn layouts_and_constants_are_those_of_the_headers() {
        if objection(std::iter::empty()).is_some() {
            return tutti_test_support::skip("it needs libfabric-dev");
        }
        let fields = FIELDS.iter().map(|(structure, field, offset, size)| {
            let field = field.trim_start_matches("r#");
            format!("offsetof(struct {structure}, {field}) == {offset} && sizeof ((struct {structure} *) 0)->{field} == {size}")
        });
        // The library reads or writes all of these, in our memory.
        let whole = [
            ("fi_av_attr", "<=", size_of::<Roomy<AvAttr>>()),
            ("fi_cq_attr", "<=", size_of::<Roomy<CqAttr>>()),
            ("fi_cq_err_entry", "<=", size_of::<Roomy<CqError>>()),
            ("fi_eq_attr", "<=", size_of::<Roomy<EqAttr>>()),
            ("fi_eq_err_entry", "<=", size_of::<Roomy<EqError>>()),
            ("fi_cq_msg_entry", "==", size_of::<CqEntry>()),
            ("fi_context2", "==", size_of::<Scratch>()),
        ];
        let sizes = whole.map(|(structure, is, size)| format!("sizeof(struct {structure}) {is} {size}"));
        let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}ull"));
        assert_eq!(objection(fields.chain(sizes).chain(constants)), None);
        assert!(objection(["offsetof(struct fi_info, caps) == 0".into()].into_iter()).is_some());
    }
}
