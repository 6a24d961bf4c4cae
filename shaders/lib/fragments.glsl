// Which elements of a square cooperative matrix each invocation holds. Vulkan leaves that to the driver, so this is only
// for those where devfw knows it, and has tried it.
//
// A *line* is a row, or in a right operand a column. An invocation has its part of one line, and then that of the next.

layout(constant_id = 44) const uint LINE_LANES = 4;  // So many neighbouring invocations share a line,
layout(constant_id = 45) const uint RUN = 2;         // and take turns at so many of its elements: 1 or 2.

#define SIDE MATRIX_M
#define LANE gl_SubgroupInvocationID
#define EACH(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)

const uint ELEMENTS = SIDE * SIDE / SUBGROUP, LINE_PART = SIDE / LINE_LANES, HELD_LINES = ELEMENTS / LINE_PART;

// Which of its invocation's lines an element is in, and which line of the matrix that is.
#define HELD(element) ((element) / LINE_PART)
uint line_of(const uint held) { return LANE / LINE_LANES + held * (SUBGROUP / LINE_LANES); }

// Where in a line the `at`th element of a lane's part lies.
uint place_in_line(const uint lane, const uint at) { return (at / RUN * LINE_LANES + lane) * RUN + at % RUN; }
