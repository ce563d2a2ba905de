"""The KohakuTPU target: a code generator and a bit-exact, cycle-modelled simulator."""
