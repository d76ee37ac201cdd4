package v1alpha1

import (
	"fmt"
	"syscall"
)

// ContainerEnd says how a container ended, from the exit code and the reason that its runtime gives.
func ContainerEnd(name string, exitCode int32, reason string) string {
	const signalled, lastSignal = 128, 64
	switch signal := exitCode - signalled; {
	case reason == "OOMKilled":
		return fmt.Sprintf("container %s ran out of memory (OOMKilled, exit code %d)", name, exitCode)
	case signal > 0 && signal <= lastSignal:
		return fmt.Sprintf("container %s ended with exit code %d, that of signal %d (%s)", name, exitCode, signal, syscall.Signal(signal))
	}
	return fmt.Sprintf("container %s ended with exit code %d", name, exitCode)
}
