package node

import "drover.dev/drover/api/v1alpha1"

// cpuid runs that instruction for a leaf's first subleaf.
func cpuid(leaf uint32) (ebx, ecx uint32)

func describeRegisters(status *v1alpha1.MigrationNodeStatus) {
	const featuresLeaf, xsaveEnabled, xsaveLeaf = 1, 1 << 27, 0xd
	if _, features := cpuid(featuresLeaf); features&xsaveEnabled != 0 {
		size, _ := cpuid(xsaveLeaf)
		status.XSaveBytes = int32(size)
	}
}
