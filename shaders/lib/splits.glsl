// Several workgroups each do a part of one tile. The last to finish combines the parts, always in the same order, so
// nobody waits for anybody. The shader first defines SPARE_WORD: a word of shared memory that is free by then.

DIVISOR(splits)
ADDRESS(partial_sums)
ADDRESS(arrivals)

layout(buffer_reference, buffer_reference_align = 16) coherent buffer Partials { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Counters { uint at[]; };

// Whether the other `parts - 1` workgroups have written their parts. The count is left at zero for the next run.
bool arrives_last(const uint tile_index, const uint parts) {
    memoryBarrierBuffer();
    barrier();
    if (THREAD == 0) {
        // The atomic orders memory itself. A memory barrier here would be a divergent control barrier on Metal.
        SPARE_WORD = atomicAdd(
            Counters(arrivals()).at[tile_index], 1, gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease);
        if (SPARE_WORD == parts - 1) Counters(arrivals()).at[tile_index] = 0;
    }
    barrier();
    if (SPARE_WORD != parts - 1) return false;
    memoryBarrierBuffer();
    return true;
}
