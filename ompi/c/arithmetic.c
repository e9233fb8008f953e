/* MPI's operations and basic types in the engine's terms. */
#include "pml.h"

#include "opal/datatype/opal_datatype_internal.h"

uint8_t integer_element(size_t size, bool is_signed) {
    return SPINWIRE_I8 + 2 * __builtin_ctzl(size) + !is_signed;
}

/* The flag that the layer below has for that is missing from Fortran's parameterised types. */
bool is_scalar(const ompi_datatype_t *basic) {
    uint16_t id = basic->super.id;
    return id >= OPAL_DATATYPE_FIRST_TYPE && id < OPAL_DATATYPE_UNAVAILABLE && basic->super.nbElems == 1;
}

static inline int op_of(MPI_Op op) {
    const MPI_Op ops[] = {
        [SPINWIRE_SUM] = MPI_SUM, [SPINWIRE_PRODUCT] = MPI_PROD, [SPINWIRE_MIN] = MPI_MIN, [SPINWIRE_MAX] = MPI_MAX,
        [SPINWIRE_AND] = MPI_BAND, [SPINWIRE_OR] = MPI_BOR, [SPINWIRE_XOR] = MPI_BXOR,
        [SPINWIRE_LOGICAL_AND] = MPI_LAND, [SPINWIRE_LOGICAL_OR] = MPI_LOR, [SPINWIRE_LOGICAL_XOR] = MPI_LXOR,
    };
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++)
        if (ops[i] == op) return i;
    return -1;
}

bool name_arithmetic(MPI_Op op, const ompi_datatype_t *basic, uint8_t *code, uint8_t *element) {
    int found = OPAL_LIKELY(op == MPI_SUM) ? SPINWIRE_SUM : op_of(op);
    if (found < 0 || !is_scalar(basic)) return false;
    *code = found;
    switch (basic->super.id) {
    case OPAL_DATATYPE_INT1: case OPAL_DATATYPE_INT2: case OPAL_DATATYPE_INT4: case OPAL_DATATYPE_INT8: case OPAL_DATATYPE_LONG:
        return *element = integer_element(basic->super.size, true), true;
    case OPAL_DATATYPE_UINT1: case OPAL_DATATYPE_UINT2: case OPAL_DATATYPE_UINT4: case OPAL_DATATYPE_UINT8:
    case OPAL_DATATYPE_UNSIGNED_LONG: case OPAL_DATATYPE_BOOL:
        /* Open MPI takes MPI_Offset for unsigned, which it is not. */
        return *element = integer_element(basic->super.size, basic == MPI_OFFSET), true;
    case OPAL_DATATYPE_FLOAT4: return *element = SPINWIRE_F32, found <= SPINWIRE_MAX;
    case OPAL_DATATYPE_FLOAT8: return *element = SPINWIRE_F64, found <= SPINWIRE_MAX;
    /* A sum of complex numbers is a sum of their parts. */
    case OPAL_DATATYPE_FLOAT_COMPLEX: return *element = SPINWIRE_F32, found == SPINWIRE_SUM;
    case OPAL_DATATYPE_DOUBLE_COMPLEX: return *element = SPINWIRE_F64, found == SPINWIRE_SUM;
    default: return false;
    }
}
