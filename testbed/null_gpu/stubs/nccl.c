// An NCCL that moves no data. It logs each call to $NULL_LOGS/nccl-$RANK.log, for collectives.py.
//
// A collective returns only when all of its ranks have called it. That is stricter than NCCL, whose calls only queue
// work, so a deadlock between NCCL and gloo shows as a hang. With $NULL_ALONE it waits for no one.
// Functions that are not here return success.
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int null_use(const void *pointer);

enum { UNHANDLED_CUDA_ERROR = 1, INVALID_USAGE = 5, MOST_RANKS = 512, NONE = -1 };

typedef struct {
    char text[128];
} Id;

typedef struct {
    Id id;
    int size;
    int rank;
    atomic_long *calls;  // of each rank, in a file that they share
} Comm;

static int open_log(const char *kind, const char *name, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%s.log", getenv("NULL_LOGS"), kind, name);
    return open(path, O_CREAT | O_CLOEXEC | flags, 0644);
}

// `detail` is the reduction, the root or the peer.
static void record(Comm *comm, const char *operation, size_t count, int dtype, int detail) {
    static int log;
    if (!log) log = open_log("nccl", getenv("RANK"), O_WRONLY | O_APPEND);
    dprintf(log, "%s %d %d %s %zu %d %d\n", comm->id.text, comm->size, comm->rank, operation, count, dtype, detail);
}

static int collective(Comm *comm, const char *operation, void *from, void *to, size_t count, int dtype, int detail) {
    record(comm, operation, count, dtype, detail);
    long calls = ++comm->calls[comm->rank];
    for (int rank = 0; rank < comm->size && !getenv("NULL_ALONE"); rank++)
        while (comm->calls[rank] < calls) usleep(1000);
    return !count || (null_use(from) && null_use(to)) ? 0 : UNHANDLED_CUDA_ERROR;
}

static int transfer(Comm *comm, const char *operation, void *buffer, size_t count, int dtype, int peer) {
    record(comm, operation, count, dtype, peer);
    return !count || null_use(buffer) ? 0 : UNHANDLED_CUDA_ERROR;
}

int ncclGetVersion(int *version) {
    *version = 22907;
    return 0;
}

const char *ncclGetErrorString(int error) { return "null"; }

const char *ncclGetLastError(Comm *comm) { return "null"; }

int ncclCommGetAsyncError(Comm *comm, int *error) {
    *error = 0;
    return 0;
}

int ncclGetUniqueId(Id *id) {
    static atomic_int made;
    memset(id, 0, sizeof *id);
    sprintf(id->text, "%s.%d", getenv("RANK"), made++);
    return 0;
}

int ncclCommInitRank(Comm **comm, int size, Id id, int rank) {
    size_t bytes = MOST_RANKS * sizeof(atomic_long);
    int file = open_log("comm", id.text, O_RDWR);
    if (ftruncate(file, bytes)) return INVALID_USAGE;
    *comm = malloc(sizeof(Comm));
    **comm = (Comm){id, size, rank, mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)};
    close(file);
    return collective(*comm, "init", NULL, NULL, 0, NONE, NONE);
}

int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank) { return ncclCommInitRank(comm, size, id, rank); }

int ncclCommInitRankScalable(Comm **comm, int size, int rank, int count, Id *ids) {
    return ncclCommInitRank(comm, size, ids[0], rank);
}

int ncclCommSplit(void) { return INVALID_USAGE; }  // torch splits only if init_process_group has a device_id

int ncclAllReduce(void *from, void *to, size_t count, int dtype, int reduction, Comm *comm) {
    return collective(comm, "all_reduce", from, to, count, dtype, reduction);
}

int ncclReduceScatter(void *from, void *to, size_t count, int dtype, int reduction, Comm *comm) {
    return collective(comm, "reduce_scatter", from, to, count, dtype, reduction);
}

int ncclReduce(void *from, void *to, size_t count, int dtype, int reduction, int root, Comm *comm) {
    return collective(comm, "reduce", from, to, count, dtype, root);
}

int ncclAllGather(void *from, void *to, size_t count, int dtype, Comm *comm) {
    return collective(comm, "all_gather", from, to, count, dtype, NONE);
}

int ncclAlltoAll(void *from, void *to, size_t count, int dtype, Comm *comm) {
    return collective(comm, "all_to_all", from, to, count, dtype, NONE);
}

int ncclBroadcast(void *from, void *to, size_t count, int dtype, int root, Comm *comm) {
    return collective(comm, "broadcast", from, to, count, dtype, root);
}

int ncclBcast(void *buffer, size_t count, int dtype, int root, Comm *comm) {
    return ncclBroadcast(buffer, buffer, count, dtype, root, comm);
}

int ncclSend(void *buffer, size_t count, int dtype, int peer, Comm *comm) {
    return transfer(comm, "send", buffer, count, dtype, peer);
}

int ncclRecv(void *buffer, size_t count, int dtype, int peer, Comm *comm) {
    return transfer(comm, "recv", buffer, count, dtype, peer);
}
