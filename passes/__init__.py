"""The built-in passes, one job a file. Importing them registers them."""

from kohaku_ir.passes.choreo import (
    canonicalize_sections,
    hoist_bases,
    order_dispatch,
    plan_memory,
    roll_loops,
)
from kohaku_ir.passes.lowering import choreograph
from kohaku_ir.passes.pipelines import CHOREOGRAPHY_PASSES, TENSOR_PASSES
from kohaku_ir.passes.plan import (
    assign_layouts,
    candidates,
    dissolve_plan,
    expose_values,
    extend_sums,
    form_fusions,
    insert_relayouts,
    outline_host,
    scale_seeds,
    store_masks,
    version1,
)
from kohaku_ir.passes.tensor import (
    center_lm_head,
    center_rows,
    conv_grad_to_phases,
    drop_gradient_marks,
    eliminate_common_subexpressions,
    eliminate_dead_code,
    encode_states,
    fold_batch_norm,
    fold_constants,
    fold_norms,
    fuse_elementwise,
    hoist_max_pools,
    hoist_slices,
    join_products,
    legalize,
    lower_indexing,
    lower_integers,
    multiply_by_reciprocals,
    pair_halves,
    prepare_training_convs,
    recognize_gelu,
    recompute_rows,
    share_keys,
    simplify,
    sink_reshapes,
    split_softmax,
)
from kohaku_ir.passes.tensor.rescale_channels import rescale_channels
