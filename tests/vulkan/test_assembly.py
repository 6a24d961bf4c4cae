"""The report on other GPUs finds loops and spills in Mesa's listings."""

from scripts.gpus.assembly import Loop, inner_loop, spills_in_loops

INTEL = """
send(8)  null<1>UW  g9<0,1,0>UD
    data MsgDesc: (DC OWORD block write, bti 253, owords = 2, aligned = 0)
LABEL1:
send(8)  g9<1>UW  g1<0,1,0>UD
    data MsgDesc: (DC OWORD block read, bti 253, owords = 2, aligned = 0)
LABEL0:
send(8)  g6<1>UW  g2<0,1,0>UD
    dp data 1 MsgDesc: (untyped surface read, Surface = 254, SIMD8, Mask = 0x0)
mad(8)   g3<1>F  g3<4,4,1>F  g6<4,4,1>F  g7<4,4,1>F
mad(8)   g4<1>F  g4<4,4,1>F  g6<4,4,1>F  g8<4,4,1>F
(-f0.0) while(8) JIP:  LABEL0
while(8) JIP:  LABEL1
"""
AMD = """
BB0:
    s_cbranch_execz BB2
BB1:
    ds_load_b128 v[4:7], v0
    v_fmac_f32_e32 v1, v4, v5
    s_branch BB1
BB2:
    v_fmac_f32_e32 v1, v4, v5
"""


def test_intel():
    assert (inner_loop(INTEL), spills_in_loops(INTEL)) == (Loop(instructions=4, fmas=2, loads=1), 1)


def test_amd():
    assert (inner_loop(AMD), spills_in_loops(AMD)) == (Loop(instructions=3, fmas=1, loads=1), 0)
