// How reductions and scans divide their rows. A team of LANES invocations has a row, or IN_PIECES one piece of a long
// one. Where it is the rows that are neighbours in memory (INTERLEAVED), neighbouring invocations take neighbouring rows.

layout(constant_id = 3) const uint LANES = 1;
layout(constant_id = 4) const bool INTERLEAVED = false;
layout(constant_id = 5) const bool IN_PIECES = false;

DIVISOR(rows)
SIZE(row_length)
SIZE(pieces)
SIZE(piece_length)
ADDRESS(partials)  // For each piece of each row: the bits of its result, and the position of its winner.

const uint TEAMS = THREADS / LANES, LANE_GAP = INTERLEAVED ? TEAMS : 1;

uint own_lane, row, piece, begin, end;
bool is_spare;  // A team past the last repeats another's work, so as to reach the barriers, and writes nothing.

void join_team() {
    const uint team = workgroup() * TEAMS + (INTERLEAVED ? THREAD % TEAMS : THREAD / LANES);
    const uint teams = rows().x * (IN_PIECES ? pieces() : 1);
    own_lane = THREAD / LANE_GAP % LANES;
    is_spare = team >= teams;
    piece = IN_PIECES ? divide(min(team, teams - 1), rows()) : 0;
    row = remainder(min(team, teams - 1), piece, rows());
    begin = piece * piece_length();
    end = IN_PIECES ? min(begin + piece_length(), row_length()) : row_length();
}
