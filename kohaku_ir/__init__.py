"""A graph IR, pass manager and back ends for the KohakuTPU accelerator."""
