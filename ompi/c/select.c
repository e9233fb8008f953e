/* Whether this build fits the Open MPI that has loaded it, and having that Open MPI choose it. */
#include "pml.h"

#include "ompi/message/message.h"
#include "ompi/runtime/params.h"
#include "ompi/win/win.h"
#include "opal/mca/base/mca_base_var.h"
#include "opal/runtime/opal_params.h"
#include "opal/util/argv.h"
#if OMPI_SERIES == 500
#include "opal/mca/accelerator/base/base.h"
#endif

/* The file's name has vouched for the version. The options that Open MPI was configured with, such as
 * debugging, change layouts too. */
const char *misfit(void) {
#define CHECK(type) if (type##_class.cls_sizeof != sizeof(type)) return #type " has another size"
    CHECK(opal_object_t);
    CHECK(opal_proc_t);
    CHECK(opal_datatype_t);
    CHECK(ompi_group_t);
    CHECK(ompi_communicator_t);
    CHECK(ompi_request_t);
    CHECK(ompi_message_t);
    CHECK(ompi_win_t);
    if (ompi_have_sparse_group_storage != OMPI_GROUP_SPARSE) return "its groups are stored another way";
#if OMPI_SERIES == 401
    if (opal_cuda_support)
        return "spinwire cannot reach a GPU's memory; set OMPI_MCA_opal_cuda_support=0 if no buffer is there";
#else
    if (strcmp(opal_accelerator_base_selected_component.base_version.mca_component_name, "null"))
        return "spinwire cannot reach a GPU's memory; set OMPI_MCA_accelerator=null if no buffer is there";
#if OPAL_ENABLE_FT_MPI
    if (ompi_ftmpi_enabled) return "fault tolerance works only on Open MPI's own pml; leave out --with-ft to use spinwire";
#endif
#endif
    return NULL;
}

/* The components that a framework may use, as the user's variables and files have them. */
typedef struct {
    const char *framework;
    char **names;
    bool excludes, from_a_file;
} choice_t;

static choice_t read_choice(const char *project, const char *framework) {
    static char *value;
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    value = NULL;
    /* The framework registers it anew as it opens. */
    int variable = mca_base_var_register(project, framework, NULL, NULL, NULL, MCA_BASE_VAR_TYPE_STRING, NULL, 0,
                                         MCA_BASE_VAR_FLAG_SETTABLE, OPAL_INFO_LVL_2, MCA_BASE_VAR_SCOPE_ALL_EQ, &value);
    mca_base_var_get_value(variable, NULL, &source, NULL);
    const char *list = value && *value ? value : "^";
    choice_t choice = {framework, opal_argv_split(list + strspn(list, "^"), ','), *list == '^',
                       source == MCA_BASE_VAR_SOURCE_FILE};
    mca_base_var_deregister(variable);
    return choice;
}

static int place_of(const choice_t *choice, const char *name) {
    for (int i = 0; choice->names && choice->names[i]; i++)
        if (!strcmp(choice->names[i], name)) return i;
    return -1;
}

static void allow(choice_t *choice, const char *name, bool allowed) {
    int place = place_of(choice, name), count = opal_argv_count(choice->names);
    if (allowed != choice->excludes && place < 0) opal_argv_append_nosize(&choice->names, name);
    if (allowed == choice->excludes && place >= 0) opal_argv_delete(&count, &choice->names, place, 1);
}

static void write_choice(choice_t *choice) {
    char variable[32], *names = opal_argv_join(choice->names, ','), *value;
    snprintf(variable, sizeof variable, "OMPI_MCA_%s", choice->framework);
    if (names && asprintf(&value, "%s%s", choice->excludes && *names ? "^" : "", names) >= 0) {
        setenv(variable, value, true);
        free(value);
    }
    free(names);
    opal_argv_free(choice->names);
}

/* Whether spinwire's component may serve the framework. Only the job's own choice can forbid that. */
static bool is_wanted(const char *framework) {
    choice_t choice = read_choice("ompi", framework);
    bool wanted = choice.from_a_file || (place_of(&choice, "spinwire") < 0) == choice.excludes;
    opal_argv_free(choice.names);
    return wanted;
}

bool needs_btls;

bool select_components(void) {
    if (!is_wanted("pml")) return false;
    /* Named alone, they spare the start of the job the others' search for hardware. */
    setenv("OMPI_MCA_pml", "spinwire", true);
    if (!(needs_btls = !is_wanted("osc"))) {
        /* osc/sm only allocates the memory that a host's ranks share. */
        setenv("OMPI_MCA_osc", "spinwire,sm", true);
        setenv("OMPI_MCA_btl", "self", false);
        return true;
    }
    /* btl/ofi would find spinwire's provider, and it sleeps for a second as it closes. */
    choice_t btl = read_choice("opal", "btl");
    if (btl.excludes) allow(&btl, "ofi", false);
    write_choice(&btl);
    return true;
}
