package lock

import (
	"testing"

	"drover.dev/drover/network/networktest"
)

func TestMain(m *testing.M) { networktest.Main(m) }
