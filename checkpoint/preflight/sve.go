package preflight

import (
	"encoding/binary"
	"slices"
)

// holdsSVEState reports whether a thread's NT_ARM_SVE register set has anything that its 128-bit vector registers,
// which are all that CRIU saves, do not. What they lack reads as zeros after a restore.
func holdsSVEState(set []byte) bool {
	const headerSize, fullForm, vectors, predicates, savedBytes = 16, 1, 32, 17, 16 // The last predicate is FFR.
	if len(set) < headerSize {
		return true
	}
	length, flags, registers := int(binary.LittleEndian.Uint16(set[8:])), binary.LittleEndian.Uint16(set[12:]), set[headerSize:]
	if flags&fullForm == 0 {
		return false
	}
	if length < savedBytes || len(registers) < vectors*length+predicates*length/8 {
		return true
	}
	used := func(bytes []byte) bool { return slices.Max(append([]byte{0}, bytes...)) != 0 }
	for vector := range slices.Chunk(registers[:vectors*length], length) {
		if used(vector[savedBytes:]) {
			return true
		}
	}
	return used(registers[vectors*length:][:predicates*length/8])
}
