// Several workgroups each do a part of one tile. The last to finish combines the parts, always in the same order, so
// nobody waits for anybody. The shader first defines SPARE_WORD: a word of shared memory that is free by then.

DIVISOR(splits)
ADDRESS(partial_sums)
ADDRESS(arrivals)

layout(buffer_reference, buffer_reference_align = 16) coherent buffer Partials { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Counters { uint at[]; };

// `barrier()` orders shared memory only. The parts reach the last workgroup along a chain, from each writer to its
// thread 0, through the counter, and from that thread 0 to each reader, and every link must order buffers.
void barrier_for_parts() {
    controlBarrier(
        gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}

// Whether the other `parts - 1` workgroups have written their parts. The count is left at zero for the next run.
bool arrives_last(const uint tile_index, const uint parts) {
    memoryBarrierBuffer();
    barrier_for_parts();
    if (THREAD == 0) {
        // The atomic orders memory itself. A memory barrier here would be a divergent control barrier on Metal.
        SPARE_WORD = atomicAdd(
            Counters(arrivals()).at[tile_index], 1, gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease);
        if (SPARE_WORD == parts - 1) Counters(arrivals()).at[tile_index] = 0;
    }
    barrier_for_parts();
    if (SPARE_WORD != parts - 1) return false;
    memoryBarrierBuffer();
    return true;
}
