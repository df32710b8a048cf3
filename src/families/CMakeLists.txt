# One line and one folder for each family of kernels. The order breaks the planner's ties.
add_family(per_slot)
add_family(portable)
add_family(hopper_linear)
add_family(hopper_experts)
add_family(sm100)
add_family(sm120)
add_family(sm120_tiled)
add_family(cpu)
