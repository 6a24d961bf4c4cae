/* Preloaded, this makes Mesa's Intel driver find one GPU that is not there. Its memory is a sparse file, and its
 * kernel driver agrees to everything and runs nothing, which is enough to compile pipelines.
 *
 * I915_GPU is "PCI-ID SLICES SUBSLICES EUS DISCRETE". The counts are for each slice and for each subslice. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <i915_drm.h>
#include <xf86drm.h>

#define OBJECT_BYTES (1ull << 32) /* Each object has this much of the file. */
#define MEMORY_BYTES (8ull << 30)

static int pci_id, slices, subslices, eus, discrete;
static unsigned handles;

static drmDevicePtr the_device(void) {
    static char path[32], *nodes[DRM_NODE_MAX] = {[DRM_NODE_PRIMARY] = path, [DRM_NODE_RENDER] = path};
    static drmPciBusInfo bus;
    static drmPciDeviceInfo pci = {.vendor_id = 0x8086};
    static drmDevice device = {nodes, 1 << DRM_NODE_RENDER, DRM_BUS_PCI, {&bus}, {&pci}};
    if (!path[0]) {
        int file = memfd_create("i915", 0);
        if (ftruncate(file, OBJECT_BYTES << 20)) abort();
        if (sscanf(getenv("I915_GPU"), "%x %d %d %d %d", &pci_id, &slices, &subslices, &eus, &discrete) != 5) abort();
        sprintf(path, "/proc/self/fd/%d", file);
        pci.device_id = pci_id;
        pci.revision_id = 8; /* Low revisions are prototypes, for which the compiler works around faults. */
    }
    return &device;
}

int drmGetDevices2(uint32_t flags, drmDevicePtr devices[], int room) {
    if (devices) devices[0] = the_device();
    return 1;
}
int drmGetDevice2(int file, uint32_t flags, drmDevicePtr *device) {
    *device = the_device();
    return 0;
}
void drmFreeDevice(drmDevicePtr *device) {}
void drmFreeDevices(drmDevicePtr devices[], int count) {}

static int parameter(int name) {
    switch (name) {
    case I915_PARAM_CHIPSET_ID: return pci_id;
    case I915_PARAM_REVISION: return the_device()->deviceinfo.pci->revision_id;
    case I915_PARAM_CS_TIMESTAMP_FREQUENCY: return 12000000;
    case I915_PARAM_MMAP_GTT_VERSION: return 4;
    case I915_PARAM_PERF_REVISION: return 0;
    default: return 1;
    }
}

static void set_bits(unsigned char *bytes, int count) {
    for (int bit = 0; bit < count; ++bit) bytes[bit / 8] |= 1 << bit % 8;
}

/* Each of these fills zeroed memory, and gives its length. */
static int topology(struct drm_i915_query_topology_info *out) {
    int subslice_bytes = (subslices + 7) / 8, eu_bytes = (eus + 7) / 8, first_eu = 1 + slices * subslice_bytes;
    *out = (struct drm_i915_query_topology_info){0, slices, subslices, eus, 1, subslice_bytes, first_eu, eu_bytes};
    set_bits(out->data, slices);
    for (int i = 0; i < slices; ++i) set_bits(out->data + 1 + i * subslice_bytes, subslices);
    for (int i = 0; i < slices * subslices; ++i) set_bits(out->data + first_eu + i * eu_bytes, eus);
    return sizeof *out + first_eu + slices * subslices * eu_bytes;
}

static int engines(struct drm_i915_query_engine_info *out) {
    out->num_engines = 1;
    out->engines[0].engine.engine_class = I915_ENGINE_CLASS_RENDER;
    return sizeof *out + sizeof out->engines[0];
}

static int regions(struct drm_i915_query_memory_regions *out) {
    out->num_regions = 1 + discrete;
    for (int i = 0; i <= discrete; ++i) {
        out->regions[i].region.memory_class = i ? I915_MEMORY_CLASS_DEVICE : I915_MEMORY_CLASS_SYSTEM;
        out->regions[i].probed_size = out->regions[i].unallocated_size = MEMORY_BYTES;
    }
    return sizeof *out + out->num_regions * sizeof out->regions[0];
}

static void answer(struct drm_i915_query_item *item) {
    void *out = calloc(1, 4096);
    int id = item->query_id, room = item->length;
    if (id == DRM_I915_QUERY_TOPOLOGY_INFO || id == DRM_I915_QUERY_GEOMETRY_SUBSLICES) item->length = topology(out);
    else if (id == DRM_I915_QUERY_ENGINE_INFO) item->length = engines(out);
    else if (id == DRM_I915_QUERY_MEMORY_REGIONS) item->length = regions(out);
    else item->length = -EINVAL;
    if (item->length > 0 && room >= item->length) memcpy((void *)item->data_ptr, out, item->length);
    free(out);
}

static void serve(unsigned request, void *argument) {
#define AS(type) ((struct type *)argument)
    unsigned fresh = __atomic_add_fetch(&handles, 1, __ATOMIC_RELAXED);
    switch (request) {
    case DRM_IOCTL_VERSION:
        AS(drm_version)->name_len = AS(drm_version)->date_len = AS(drm_version)->desc_len = 4;
        if (!AS(drm_version)->name) break;
        memcpy(AS(drm_version)->name, "i915", 4);
        memcpy(AS(drm_version)->date, "none", 4);
        memcpy(AS(drm_version)->desc, "none", 4);
        break;
    case DRM_IOCTL_GET_CAP: AS(drm_get_cap)->value = 1; break;
    case DRM_IOCTL_SYNCOBJ_CREATE: AS(drm_syncobj_create)->handle = fresh; break;
    case DRM_IOCTL_I915_GETPARAM: *AS(drm_i915_getparam)->value = parameter(AS(drm_i915_getparam)->param); break;
    case DRM_IOCTL_I915_GEM_GET_APERTURE: AS(drm_i915_gem_get_aperture)->aper_size = MEMORY_BYTES; break;
    case DRM_IOCTL_I915_GEM_CREATE: AS(drm_i915_gem_create)->handle = fresh; break;
    case DRM_IOCTL_I915_GEM_CREATE_EXT: AS(drm_i915_gem_create_ext)->handle = fresh; break;
    case DRM_IOCTL_I915_GEM_CONTEXT_CREATE_EXT: AS(drm_i915_gem_context_create_ext)->ctx_id = fresh; break;
    case DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM:
        if (AS(drm_i915_gem_context_param)->param == I915_CONTEXT_PARAM_GTT_SIZE)
            AS(drm_i915_gem_context_param)->value = 1ull << 48;
        break;
    case DRM_IOCTL_I915_GEM_MMAP_OFFSET:
        AS(drm_i915_gem_mmap_offset)->offset = AS(drm_i915_gem_mmap_offset)->handle * OBJECT_BYTES;
        break;
    case DRM_IOCTL_I915_QUERY:
        for (unsigned i = 0; i < AS(drm_i915_query)->num_items; ++i)
            answer((struct drm_i915_query_item *)AS(drm_i915_query)->items_ptr + i);
    }
}

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (_IOC_TYPE(request) != DRM_IOCTL_BASE)
        return ((int (*)(int, unsigned long, ...))dlsym(RTLD_NEXT, "ioctl"))(file, request, argument);
    serve(request, argument);
    return 0;
}
