//! The collectives. Each is written once, and becomes a blocking method and a constructor of [`Call`], and the same
//! two for GPU buffers.

use tutti_core::Collective::*;

use crate::call::Builder;
use crate::layout::layout;
use crate::{Block, Call, Communicator, Element, Op, Reducible, Result};

/// What holds a collective's elements.
type Data<T> = [T];

macro_rules! on_host {
    ($(
        $(#[$doc:meta])+
        fn $name:ident<$a:lifetime $(, $t:ident: $bound:ident)?>($($argument:ident: $type:ty),*) = $builder:expr;
    )+) => {
        /// The blocking collectives. Every rank makes the same calls in the same order, and may pick the form in place
        /// or the other as it likes. A buffer that a rank does not use is left alone, and may be empty.
        #[allow(clippy::needless_lifetimes, clippy::extra_unused_lifetimes, reason = "the constructors need them")]
        impl Communicator {$(
            $(#[$doc])+
            #[inline]
            pub fn $name<$a $(, $t: $bound)?>(&self $(, $argument: $type)*) -> Result<()> {
                self.run(Call::$name($($argument),*)).map(drop)
            }
        )+}

        impl<'a> Call<'a> {$(
            #[doc = concat!("Describes [`Communicator::", stringify!($name), "`].")]
            #[inline]
            pub fn $name$(<$t: $bound>)?($($argument: $type),*) -> Self {
                $builder.build()
            }
        )+}
    };
}

/// Hands the list of collectives to a macro. `Data` and `Builder` are those of the module that uses this.
macro_rules! for_each_collective { ($define:ident) => { $define! {
    /// Gives every rank the reduction of all inputs, element by element.
    fn allreduce<'a, T: Reducible>(input: &'a Data<T>, output: &'a mut Data<T>, op: Op<T>) =
        Builder::apart(Allreduce, input, output).op(op);

    /// Replaces `data` on every rank with the reduction of all ranks' `data`.
    fn allreduce_in_place<'a, T: Reducible>(data: &'a mut Data<T>, op: Op<T>) = Builder::in_place(Allreduce, data).op(op);

    /// Gives `root` the reduction of all inputs. Only the root uses `output`.
    fn reduce<'a, T: Reducible>(input: &'a Data<T>, output: &'a mut Data<T>, op: Op<T>, root: usize) =
        Builder::apart(Reduce, input, output).op(op).root(root);

    /// Replaces the root's `data` with the reduction of all ranks' `data`. That of the others stays as it is.
    fn reduce_in_place<'a, T: Reducible>(data: &'a mut Data<T>, op: Op<T>, root: usize) =
        Builder::in_place(Reduce, data).op(op).root(root);

    /// Gives every rank the input of `root`. Only the root uses `input`.
    fn broadcast<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>, root: usize) =
        Builder::apart(Broadcast, input, output).root(root);

    /// Replaces `data` on every rank with that of `root`.
    fn broadcast_in_place<'a, T: Element>(data: &'a mut Data<T>, root: usize) =
        Builder::in_place(Broadcast, data).root(root);

    /// Gives every rank all inputs in rank order, so `output` is [`size`](Self::size) times as long as `input`.
    fn allgather<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>) = Builder::apart(Allgather, input, output);

    /// `data` has an equal block for each rank. Each rank brings its own, and gets the others filled in.
    fn allgather_in_place<'a, T: Element>(data: &'a mut Data<T>) = Builder::in_place(Allgather, data);

    /// Reduces the inputs and gives rank `r` block `r` of the result, so `input` is [`size`](Self::size) times as long
    /// as `output`.
    fn reduce_scatter<'a, T: Reducible>(input: &'a Data<T>, output: &'a mut Data<T>, op: Op<T>) =
        Builder::apart(ReduceScatter, input, output).op(op);

    /// `data` has an equal block for each rank. Rank `r` gets block `r` replaced with its reduction.
    fn reduce_scatter_in_place<'a, T: Reducible>(data: &'a mut Data<T>, op: Op<T>) =
        Builder::in_place(ReduceScatter, data).op(op);

    /// Both buffers have an equal block for each rank. Block `j` of rank `i`'s input becomes block `i` of rank `j`'s
    /// output.
    fn alltoall<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>) = Builder::apart(Alltoall, input, output);

    /// `data` has an equal block for each rank. Ranks `i` and `j` swap their blocks `j` and `i`.
    fn alltoall_in_place<'a, T: Element>(data: &'a mut Data<T>) = Builder::in_place(Alltoall, data);

    /// Gives `root` all inputs in rank order. Only the root uses `output`.
    fn gather<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>, root: usize) =
        Builder::apart(Gather, input, output).root(root);

    /// `data` has an equal block for each rank, on every rank. Each brings its own, and `root` gets them all.
    fn gather_in_place<'a, T: Element>(data: &'a mut Data<T>, root: usize) = Builder::in_place(Gather, data).root(root);

    /// Gives rank `r` block `r` of the input of `root`. Only the root uses `input`.
    fn scatter<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>, root: usize) =
        Builder::apart(Scatter, input, output).root(root);

    /// `data` has an equal block for each rank, on every rank. Each gets its own block replaced with that of `root`.
    fn scatter_in_place<'a, T: Element>(data: &'a mut Data<T>, root: usize) = Builder::in_place(Scatter, data).root(root);

    /// [`allgather`](Self::allgather) with `output` laid out by `blocks`, whose lengths are the same on all ranks.
    ///
    /// ```
    /// tutti_ccl::threads(2, &tutti_ccl::Settings::load()?, |comm| {
    ///     let mine: &[u8] = [b"tu".as_slice(), b"tti"][comm.rank()];
    ///     let mut all = [b'.'; 6];
    ///     comm.allgatherv(mine, &mut all[..5], &[2, 3])?;
    ///     assert_eq!(&all, b"tutti.");
    ///     comm.allgatherv(mine, &mut all, &[4..6, 0..3])?;
    ///     assert_eq!(&all, b"ttittu");
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    fn allgatherv<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>, blocks: &[impl Block]) =
        Builder::apart(Allgatherv, input, output).layouts(None, layout("blocks", blocks));

    /// [`allgather_in_place`](Self::allgather_in_place) with `data` laid out by `blocks`.
    fn allgatherv_in_place<'a, T: Element>(data: &'a mut Data<T>, blocks: &[impl Block]) =
        Builder::in_place(Allgatherv, data).layouts(None, layout("blocks", blocks));

    /// [`reduce_scatter`](Self::reduce_scatter) with `input` laid out by `blocks`, whose lengths are the same on all
    /// ranks.
    fn reduce_scatterv<'a, T: Reducible>(input: &'a Data<T>, output: &'a mut Data<T>, blocks: &[impl Block], op: Op<T>) =
        Builder::apart(ReduceScatterv, input, output).layouts(layout("blocks", blocks), None).op(op);

    /// [`reduce_scatter_in_place`](Self::reduce_scatter_in_place) with `data` laid out by `blocks`.
    fn reduce_scatterv_in_place<'a, T: Reducible>(data: &'a mut Data<T>, blocks: &[impl Block], op: Op<T>) =
        Builder::in_place(ReduceScatterv, data).layouts(layout("blocks", blocks), None).op(op);

    /// [`alltoall`](Self::alltoall) with a layout for each buffer. What rank `i` sends to rank `j` is as long as what
    /// `j` expects from `i`; no other rank need know that length.
    fn alltoallv<'a, T: Element>(
        input: &'a Data<T>, input_blocks: &[impl Block], output: &'a mut Data<T>, output_blocks: &[impl Block]
    ) = Builder::apart(Alltoallv, input, output)
        .layouts(layout("input_blocks", input_blocks), layout("output_blocks", output_blocks));

    /// [`alltoall_in_place`](Self::alltoall_in_place) with `data` laid out by `blocks`. Blocks that are swapped have
    /// the same length.
    fn alltoallv_in_place<'a, T: Element>(data: &'a mut Data<T>, blocks: &[impl Block]) =
        Builder::in_place(Alltoallv, data).layouts(layout("blocks", blocks), layout("blocks", blocks));

    /// [`gather`](Self::gather) with `output` laid out by `blocks`, which every rank gives, with the same lengths.
    fn gatherv<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>, blocks: &[impl Block], root: usize) =
        Builder::apart(Gatherv, input, output).layouts(None, layout("blocks", blocks)).root(root);

    /// [`gather_in_place`](Self::gather_in_place) with `data` laid out by `blocks`.
    fn gatherv_in_place<'a, T: Element>(data: &'a mut Data<T>, blocks: &[impl Block], root: usize) =
        Builder::in_place(Gatherv, data).layouts(None, layout("blocks", blocks)).root(root);

    /// [`scatter`](Self::scatter) with `input` laid out by `blocks`, which every rank gives, with the same lengths.
    fn scatterv<'a, T: Element>(input: &'a Data<T>, output: &'a mut Data<T>, blocks: &[impl Block], root: usize) =
        Builder::apart(Scatterv, input, output).layouts(layout("blocks", blocks), None).root(root);

    /// [`scatter_in_place`](Self::scatter_in_place) with `data` laid out by `blocks`.
    fn scatterv_in_place<'a, T: Element>(data: &'a mut Data<T>, blocks: &[impl Block], root: usize) =
        Builder::in_place(Scatterv, data).layouts(layout("blocks", blocks), None).root(root);

    /// Gives rank `r` the reduction of the inputs of ranks `0..=r`.
    fn scan<'a, T: Reducible>(input: &'a Data<T>, output: &'a mut Data<T>, op: Op<T>) =
        Builder::apart(Scan, input, output).op(op);

    /// Replaces `data` on rank `r` with the reduction of that of ranks `0..=r`.
    fn scan_in_place<'a, T: Reducible>(data: &'a mut Data<T>, op: Op<T>) = Builder::in_place(Scan, data).op(op);

    /// Gives rank `r` the reduction of the inputs of ranks `0..r`. Rank 0 does not use `output`.
    fn exclusive_scan<'a, T: Reducible>(input: &'a Data<T>, output: &'a mut Data<T>, op: Op<T>) =
        Builder::apart(ExclusiveScan, input, output).op(op);

    /// Replaces `data` on rank `r` with the reduction of that of ranks `0..r`. That of rank 0 stays as it is.
    fn exclusive_scan_in_place<'a, T: Reducible>(data: &'a mut Data<T>, op: Op<T>) =
        Builder::in_place(ExclusiveScan, data).op(op);

    /// Returns once every rank has called it.
    fn barrier<'a>() = Builder::barrier();
}}}

pub(crate) use for_each_collective;

for_each_collective!(on_host);
