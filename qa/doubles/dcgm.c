/* A simulated libdcgm, built with -DMAJOR=3 or 4. See gpu_world.h.
 *
 * It keeps the real one's limits and bad habits: 127 fields a group, one unknown id spoiling a
 * group, one empty string spoiling a read, errors that carry a zero, and the last value living on
 * after an unwatch. Structures are addressed by the byte offsets of NVIDIA's headers.
 *
 * "dcgm.GROUP.ENTITY.FIELD" is a value, "!STATUS", "blank" or "old:VALUE", and not supported if
 * missing. "fail.FUNCTION" is a status to return. The engine-wide pause is the file `paused`.
 */
#include "gpu_world.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/un.h>

enum { OK, BADPARAM = -1, GENERIC = -3, NOT_CONFIGURED = -5, NOT_SUPPORTED = -6, TIMEOUT = -11 };
enum { VER_MISMATCH = -12, NOT_WATCHED = -16, NOT_CONNECTED = -21, GROUP_INCOMPATIBLE = -23 };
enum { MAX_LIMIT = -24, DUPLICATE_KEY = -26, MODULE_NOT_LOADED = -33 };
enum { GPU = 1, GPU_INSTANCE = 4, COMPUTE_INSTANCE, GROUPS = 60, XID = 230 };
enum { MAX_ENTITIES = MAJOR == 3 ? 64 : 1024, LAST_FIELD = MAJOR == 3 ? 1141 : 1533 };

#define AT(type, base, offset) (*(type *)((char *)(base) + (offset)))
#define BLANK 0x7ffffffffffffff0LL
#define BLANK_DOUBLE 140737488355328.0

struct pair {
    unsigned group, id;
};

static struct {
    int used, count;
    struct pair members[MAX_ENTITIES];
} groups[GROUPS];
static struct {
    int count;
    char name[256];
    unsigned short ids[128];
} field_groups[GROUPS];
static struct {
    int64_t from, until;
} watches[GROUPS][GROUPS];
static int connection = -1, embedded;

static int enter(const char *function)
{
    struct pollfd engine = { connection, POLLIN, 0 };
    if (frozen("dcgm.frozen"))
        return TIMEOUT;
    if (lookup("trace"))
        record("trace %s", function);
    if (!embedded && (connection < 0 || poll(&engine, 1, 0)))
        return NOT_CONNECTED;
    return number(lookup("fail.%s", function), OK);
}

#define ENTER(valid, otherwise)       \
    do {                              \
        int status = enter(__func__); \
        (void)handle;                 \
        if (status || !(valid))       \
            return status ?: otherwise; \
    } while (0)
#define VERSIONED(structure, word) ENTER(AT(unsigned, structure, 0) == (word), VER_MISMATCH)

static int is_profiling(int field)
{
    return (field > 1000 && field < 1100) || field == 1532 || field == 1533;
}

static int is_known(int field)
{
    return (field > 0 && field <= LAST_FIELD) || lookup("dcgm.type.%d", field);
}

static int is_newest(void)
{
    return MAJOR == 4 && !lookup("dcgm.version");
}

static int is_paused(void)
{
    return !access(beside("paused"), F_OK);
}

static int gpu_of(struct pair entity)
{
    return entity.group == GPU ? entity.id : entity.id / 7;
}

/* Tells the tests how many groups and field groups exist, and how many profiling watches. */
static int account(void)
{
    int held = 0, profiling = 0;
    for (int g = 0; g < GROUPS; g++) {
        held += groups[g].used + !!field_groups[g].count;
        for (int f = 0; f < GROUPS; f++)
            profiling += watches[g][f].until == INT64_MAX && is_profiling(field_groups[f].ids[0]);
    }
    record("holding %d %d", held, profiling);
    return OK;
}

int dcgmInit(void)
{
    load_world();
    return OK;
}

int dcgmShutdown(void)
{
    return OK;
}

void *DcgmFieldGetById(unsigned short field)
{
    static char metadata[72];
    return is_known(field) ? metadata : NULL;
}

int dcgmVersionInfo(char *info)
{
    const char *version = lookup("dcgm.version") ?: MAJOR == 3 ? "3.3.9" : "4.6.0";
    sprintf(info + 4, "version:%s;arch:x86_64", version);
    return AT(unsigned, info, 0) == 0x02000204 ? OK : VER_MISMATCH;
}

int dcgmHostengineVersionInfo(uintptr_t handle, char *info)
{
    ENTER(1, OK);
    int status = dcgmVersionInfo(info);
    if (lookup("dcgm.engine_version"))
        sprintf(info + 4, "version:%s", lookup("dcgm.engine_version"));
    return status;
}

int dcgmStartEmbedded_v2(void *parameters)
{
    if (AT(unsigned, parameters, 0) != 0x01000048)
        return VER_MISMATCH;
    record("start embedded");
    AT(uintptr_t, parameters, 8) = 0x7fffffff;
    embedded = !lookup("fail.%s", __func__);
    return number(lookup("fail.%s", __func__), OK);
}

int dcgmConnect_v2(const char *address, unsigned *parameters, uintptr_t *handle)
{
    struct sockaddr_un path = { .sun_family = AF_UNIX };
    struct sockaddr_in port = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
    int is_unix = parameters[3];
    if (parameters[0] != 0x02000010 || parameters[1])
        return VER_MISMATCH;
    record("connect %s", address);
    snprintf(path.sun_path, sizeof path.sun_path, "%s", address);
    port.sin_port = is_unix ? 0 : htons(atoi(strrchr(address, ':') + 1));
    connection = socket(is_unix ? AF_UNIX : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    *handle = 1;
    if (!connect(connection, is_unix ? (struct sockaddr *)&path : (struct sockaddr *)&port,
                 is_unix ? sizeof path : sizeof port))
        return OK;
    close(connection);
    connection = -1;
    return NOT_CONNECTED;
}

int dcgmDisconnect(uintptr_t handle)
{
    (void)handle;
    close(connection);
    connection = -1;
    embedded = 0;
    memset(groups, 0, sizeof groups);
    memset(field_groups, 0, sizeof field_groups);
    memset(watches, 0, sizeof watches);
    record("disconnect");
    return account();
}

int dcgmStopEmbedded(uintptr_t handle)
{
    unlink(beside("paused"));
    return dcgmDisconnect(handle);
}

int dcgmGetAllDevices(uintptr_t handle, unsigned *ids, int *count)
{
    ENTER(1, OK);
    for (*count = 0; *count < number(lookup("gpus"), 0); ++*count)
        ids[*count] = *count;
    return OK;
}

int dcgmGetGpuStatus(uintptr_t handle, unsigned gpu, int *state)
{
    ENTER(1, OK);
    *state = lookup("nvml.%u.lost", gpu) ? 4 : 1;
    return OK;
}

int dcgmGetEntityGroupEntities(uintptr_t handle, int group, unsigned *ids, int *count, int flags)
{
    ENTER(lookup("dcgm.entities.%d", group) && !flags, MODULE_NOT_LOADED);
    const char *list = lookup("dcgm.entities.%d", group);
    long long id;
    for (*count = 0; next(&list, &id);)
        ids[(*count)++] = id;
    return OK;
}

/* "dcgm.mig.GPU" lists NVML's ids of the GPU instances; DCGM's own ids go by position. */
int dcgmGetGpuInstanceHierarchy(uintptr_t handle, unsigned *tree)
{
    VERSIONED(tree, 0x02011f08);
    tree[1] = 0;
    for (unsigned gpu = 0; gpu < number(lookup("gpus"), 0); gpu++) {
        const char *list = lookup("dcgm.mig.%u", gpu);
        long long nvml_id;
        for (unsigned id = 7 * gpu; next(&list, &nvml_id); id++)
            for (int is_compute = 0; is_compute < 2; is_compute++) {
                unsigned *entry = tree + 2 + 41 * tree[1]++;
                entry[0] = is_compute ? COMPUTE_INSTANCE : GPU_INSTANCE;
                entry[1] = id;
                entry[2] = is_compute ? GPU_INSTANCE : GPU;
                entry[3] = is_compute ? id : gpu;
                entry[37] = nvml_id;
                entry[38] = is_compute ? 0 : -1;
                entry[40] = 1;
            }
    }
    return OK;
}

static void list_links(unsigned *row, int group, unsigned id)
{
    const char *list = lookup("dcgm.links.%d.%u", group, id);
    long long state;
    for (*row++ = id; next(&list, &state);)
        *row++ = state;
}

int dcgmGetNvLinkLinkStatus(uintptr_t handle, unsigned *links)
{
    int is_wide = is_newest();
    int per_gpu = 1 + (is_wide ? 36 : 18), per_switch = 1 + (MAJOR == 3 ? 64 : 256);
    VERSIONED(links, MAJOR == 3 ? 0x030015bc : is_wide ? 0x050042bc : 0x040039bc);
    unsigned *switches = links + 2 + 32 * per_gpu;
    const char *list = lookup("dcgm.entities.3");
    long long id;
    for (links[1] = 0; links[1] < number(lookup("gpus"), 0); links[1]++)
        list_links(links + 2 + links[1] * per_gpu, GPU, links[1]);
    for (*switches = 0; next(&list, &id); ++*switches)
        list_links(switches + 1 + *switches * per_switch, 3, id);
    return OK;
}

/* GPUs share a PCIe switch in pairs, and each has as many NVLinks to a peer as it has links.
 * Like the real ones, older releases write their layout whatever version is asked for. */
int dcgmGetDeviceTopology(uintptr_t handle, unsigned gpu, void *topology)
{
    int is_wide = is_newest() && AT(unsigned, topology, 0) == 0x02000338;
    ENTER(1, OK);
    unsigned *count = &AT(unsigned, topology, 72), links = number(lookup("links"), 0);
    AT(uint64_t, topology, 8) = number(lookup("nvml.%u.cpus", gpu), 0);
    *count = 0;
    for (unsigned peer = 0; peer < number(lookup("gpus"), 0); peer++)
        if (peer != gpu) {
            unsigned *path = count + (1 + is_wide) * (1 + 3 * (*count)++);
            path[0] = peer;
            path[1 + is_wide] = (peer / 2 == gpu / 2 ? 2 : 0x20) | (links ? 0x80 << links : 0);
        }
    return OK;
}

int dcgmGroupCreate(uintptr_t handle, int type, const char *name, uintptr_t *id)
{
    ENTER(type == 1 && *name, BADPARAM);
    for (*id = 0; *id < GROUPS && groups[*id].used;)
        ++*id;
    if (*id == GROUPS)
        return MAX_LIMIT;
    groups[*id].used = 1;
    groups[*id].count = 0;
    for (int f = 0; f < GROUPS; f++)
        watches[*id][f].until = 0;
    return account();
}

int dcgmGroupAddEntity(uintptr_t handle, uintptr_t id, unsigned group, unsigned entity)
{
    ENTER(groups[id].count < MAX_ENTITIES, MAX_LIMIT);
    groups[id].members[groups[id].count++] = (struct pair){ group, entity };
    return OK;
}

int dcgmGroupDestroy(uintptr_t handle, uintptr_t id)
{
    ENTER(groups[id].used, NOT_CONFIGURED);
    groups[id].used = 0;
    return account();
}

int dcgmFieldGroupCreate(uintptr_t handle, int count, uint16_t *ids, char *name, uintptr_t *id)
{
    ENTER(count > 0 && count < 128, BADPARAM);
    for (int n = 0; n < count; n++)
        if (!is_known(ids[n]) || lookup("dcgm.rejects.%d", ids[n]))
            return BADPARAM;
    *id = GROUPS;
    for (int f = GROUPS - 1; f >= 0; f--)
        if (!field_groups[f].count)
            *id = f;
        else if (!strcmp(field_groups[f].name, name))
            return DUPLICATE_KEY;
    if (*id == GROUPS)
        return MAX_LIMIT;
    field_groups[*id].count = count;
    snprintf(field_groups[*id].name, sizeof field_groups[*id].name, "%s", name);
    memcpy(field_groups[*id].ids, ids, count * sizeof *ids);
    for (int g = 0; g < GROUPS; g++)
        watches[g][*id].until = 0;
    return account();
}

int dcgmFieldGroupDestroy(uintptr_t handle, uintptr_t id)
{
    ENTER(field_groups[id].count, NOT_CONFIGURED);
    field_groups[id].count = 0;
    return account();
}

static int check_profiling(uintptr_t g, uintptr_t f)
{
    const char *model = NULL;
    for (int n = 0; n < groups[g].count; n++) {
        int gpu = gpu_of(groups[g].members[n]);
        if (groups[g].members[n].group > COMPUTE_INSTANCE)
            continue;
        if (!lookup("dcgm.profiling.%d", gpu))
            return MODULE_NOT_LOADED;
        if (model && strcmp(model, lookup("nvml.%d.name", gpu)))
            return GROUP_INCOMPATIBLE;
        model = lookup("nvml.%d.name", gpu);
    }
    return field_groups[f].count > 64 ? GENERIC : number(lookup("fail.profiling"), OK);
}

int dcgmWatchFields(uintptr_t handle, uintptr_t g, uintptr_t f, int64_t period, double age, int keep)
{
    ENTER(groups[g].used && field_groups[f].count && period > 0 && age + keep > 0, BADPARAM);
    for (int n = 0; n < field_groups[f].count; n++)
        if (is_profiling(field_groups[f].ids[n]) && check_profiling(g, f))
            return check_profiling(g, f);
    watches[g][f].from = now_us();
    watches[g][f].until = INT64_MAX;
    return account();
}

int dcgmUnwatchFields(uintptr_t handle, uintptr_t g, uintptr_t f)
{
    ENTER(groups[g].used && field_groups[f].count, NOT_CONFIGURED);
    watches[g][f].until = now_us();
    return account();
}

int dcgmUpdateAllFields(uintptr_t handle, int wait)
{
    ENTER(wait == 0 || wait == 1, BADPARAM);
    return OK;
}

/* When the engine last sampled a field; 0 if never. Profiling watches that are older than
 * "dcgm.stalled" deliver nothing after that time. */
static int64_t sampled_at(struct pair entity, int field, int64_t now)
{
    int64_t latest = 0, stall = is_profiling(field) ? number(lookup("dcgm.stalled"), 0) : 0;
    for (int g = 0; g < GROUPS; g++) {
        int is_member = 0;
        for (int n = 0; n < groups[g].count; n++)
            is_member |= !memcmp(&groups[g].members[n], &entity, sizeof entity);
        for (int f = 0; is_member && f < GROUPS; f++)
            for (int n = 0; watches[g][f].until && n < field_groups[f].count; n++) {
                int64_t until = watches[g][f].from < stall ? stall : watches[g][f].until;
                if (field_groups[f].ids[n] == field && until > latest)
                    latest = until;
            }
    }
    return latest < now ? latest : now;
}

/* "xid.N" is GPU, code and time. */
static int xid(int n, struct pair entity, long long *code, long long *time)
{
    unsigned gpu;
    sscanf(lookup("xid.%d", n), "%u %lld %lld", &gpu, code, time);
    return entity.group == GPU && entity.id == gpu;
}

static void fill_value(char *out, struct pair entity, int field, int64_t time, int paused)
{
    const char *text = lookup("dcgm.%u.%u.%d", entity.group, entity.id, field);
    char type = *(lookup("dcgm.type.%d", field) ?: "i");
    int blank = !text ? 2 : strcmp(text, "blank") ? -1 : 0;
    long long code, when;

    if ((entity.group == GPU && lookup("nvml.%u.lost", entity.id)) ||
        (paused && is_profiling(field) && !lookup("nvml.%d.gpm", gpu_of(entity))))
        blank = 0;
    if (text && !strncmp(text, "old:", 4))
        text += 4, time -= 3600000000;
    memset(out, 0, 4128);
    AT(struct pair, out, 4) = entity;
    AT(uint16_t, out, 12) = field;
    AT(uint16_t, out, 14) = type;
    AT(int, out, 16) = !time ? NOT_WATCHED : text && *text == '!' ? atoi(text + 1) : OK;
    if (AT(int, out, 16))
        return;
    AT(int64_t, out, 24) = time;
    if (type == 's')
        snprintf(out + 32, 256, "%s", blank < 0 ? text : blank ? "<<<NOT_SUPPORTED>>>" : "<<<NULL>>>");
    else if (type == 'd')
        AT(double, out, 32) = blank < 0 ? amount(text) : BLANK_DOUBLE + blank;
    else if (type == 'b')
        for (unsigned *word = &AT(unsigned, out, 32); next(&text, &code);)
            *word++ = code;
    else
        AT(int64_t, out, 32) = blank < 0 ? (int64_t)amount(text) : BLANK + (field == XID ? 0 : blank);
    if (field == XID)
        AT(int64_t, out, 24) = 1;
    for (int n = 0; field == XID && lookup("xid.%d", n); n++)
        if (xid(n, entity, &code, &when))
            AT(int64_t, out, 24) = when, AT(int64_t, out, 32) = code;
}

int dcgmEntitiesGetLatestValues(uintptr_t handle, struct pair *entities, unsigned entity_count,
                                uint16_t *fields, unsigned field_count, unsigned live, char *out)
{
    ENTER(entity_count && entity_count <= MAX_ENTITIES && field_count && field_count <= 128, BADPARAM);
    int64_t now = now_us();
    int paused = is_paused();
    for (unsigned e = 0; e < entity_count; e++)
        for (unsigned f = 0; f < field_count; f++, out += 4128) {
            const char *text = lookup("dcgm.%u.%u.%d", entities[e].group, entities[e].id, fields[f]);
            if (!is_known(fields[f]) || lookup("dcgm.rejects.%d", fields[f]) || (text && !*text))
                return GENERIC;
            int64_t time = live ? now : sampled_at(entities[e], fields[f], now);
            fill_value(out, entities[e], fields[f], time, paused);
        }
    return OK;
}

int dcgmGetValuesSince_v2(uintptr_t handle, uintptr_t g, uintptr_t f, int64_t since, int64_t *resume,
                          int (*callback)(unsigned, unsigned, void *, int, void *), void *context)
{
    ENTER(field_groups[f].count == 1 && field_groups[f].ids[0] == XID, BADPARAM);
    for (struct pair *entity = groups[g].members; entity < groups[g].members + groups[g].count; entity++) {
        long long value[515] = { 0 };
        AT(uint16_t, value, 4) = XID;
        AT(uint16_t, value, 6) = 'i';
        value[2] = now_us();
        value[3] = BLANK;
        callback(entity->group, entity->id, value, 1, context);
        for (int n = 0; lookup("xid.%d", n); n++)
            if (xid(n, *entity, &value[3], &value[2]) && value[2] >= since)
                callback(entity->group, entity->id, value, 1, context);
    }
    *resume = now_us() + 1;
    return OK;
}

int dcgmProfGetSupportedMetricGroups(uintptr_t handle, unsigned *answer)
{
    VERSIONED(answer, 0x03000560);
    const char *list = lookup("dcgm.profiling.%u", answer[2]);
    long long field;
    if (!list)
        return MODULE_NOT_LOADED;
    for (int n = 0; next(&list, &field); n++) {
        unsigned *group = answer + 4 + 34 * (n / 64);
        answer[3] = n / 64 + 1;
        group[1] = n % 64 + 1;
        ((uint16_t *)(group + 2))[n % 64] = field;
    }
    return OK;
}

int dcgmProfPause(uintptr_t handle)
{
    ENTER(!lookup("nvml.0.gpm"), NOT_SUPPORTED);
    record("pause");
    return close(open(beside("paused"), O_WRONLY | O_CREAT, 0666));
}

int dcgmProfResume(uintptr_t handle)
{
    ENTER(!lookup("nvml.0.gpm"), NOT_SUPPORTED);
    record("resume");
    unlink(beside("paused"));
    return OK;
}

int dcgmHealthSet_v2(uintptr_t handle, void *parameters)
{
    VERSIONED(parameters, 0x02000028);
    return groups[AT(uintptr_t, parameters, 8)].used ? OK : NOT_CONFIGURED;
}

/* "incident.N" is entity group, entity, system, result, code and message. */
int dcgmHealthCheck(uintptr_t handle, uintptr_t g, unsigned *answer)
{
    VERSIONED(answer, MAJOR == 3 ? 0x0401050c : 0x0510500c);
    for (answer[2] = 0; lookup("incident.%u", answer[2]); answer[2]++) {
        unsigned *out = answer + 3 + 261 * answer[2];
        sscanf(lookup("incident.%u", answer[2]), "%u %u %u %u %u %1023[^\n]", &out[259], &out[260],
               &out[0], &out[1], &out[258], (char *)&out[2]);
    }
    return groups[g].used ? OK : NOT_CONFIGURED;
}

int dcgmIntrospectGetHostengineMemoryUsage(uintptr_t handle, void *usage, int wait)
{
    VERSIONED(usage, 0x01000010);
    AT(int64_t, usage, 8) = 48 << 20;
    return wait ? BADPARAM : OK;
}

int dcgmIntrospectGetHostengineCpuUtilization(uintptr_t handle, void *usage, int wait)
{
    VERSIONED(usage, 0x01000020);
    AT(double, usage, 8) = 0.015;
    return wait ? BADPARAM : OK;
}
