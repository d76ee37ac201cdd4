package node

import (
	"golang.org/x/sys/unix"

	"drover.dev/drover/api/v1alpha1"
)

func describeRegisters(status *v1alpha1.MigrationNodeStatus) {
	// The call fails without SVE.
	if setting, err := unix.PrctlRetInt(unix.PR_SVE_GET_VL, 0, 0, 0, 0); err == nil {
		status.SVEVectorBytes = int32(setting & unix.PR_SVE_VL_LEN_MASK)
	}
}
