package setup_test

import (
	"testing"

	"drover.dev/drover/network/networktest"
)

func TestMain(m *testing.M) { networktest.Main(m) }
