package faults

import (
	"testing"

	"drover.dev/drover/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
