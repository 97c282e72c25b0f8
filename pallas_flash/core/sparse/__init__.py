"""`BlockMask`: the public class, the mask that a call makes of it, and how its blocks meet a kernel's."""
