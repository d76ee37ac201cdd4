// Package health is how the agent tells its own node that it is well: systemd by notifications, and `drover-agent
// install` and `doctor` by a file.
package health

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/google/renameio/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

// File holds the SelfTest of the agent that ran last since the node booted.
const File = "/run/drover/self-test.json"

// SelfTest is the result of an agent's last self-test.
type SelfTest struct {
	AgentVersion string `json:"agentVersion"`
	Passed       bool   `json:"passed"`
	Message      string `json:"message"`
}

// Write replaces File.
func (s SelfTest) Write() error {
	content, err := json.Marshal(s)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(File), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(File, content, 0o600, renameio.WithTempDir(filepath.Dir(File)))
}

// ReadSelfTest reads File.
func ReadSelfTest() (result SelfTest, err error) {
	content, err := os.ReadFile(File)
	if err != nil {
		return result, fmt.Errorf("the agent has not finished a self-test: %w", err)
	}
	return result, json.Unmarshal(content, &result)
}

// Systemd is the service manager that started this process, if one did.
type Systemd struct {
	socket   string
	watchdog time.Duration
}

// TakeSystemd must be called before any child starts. It removes systemd's variables from the environment: a runc that
// saw them would wait for its container to report ready.
func TakeSystemd() (Systemd, error) {
	watchdog, err := daemon.SdWatchdogEnabled(true)
	s := Systemd{os.Getenv("NOTIFY_SOCKET"), watchdog}
	_ = os.Unsetenv("NOTIFY_SOCKET") // Cannot fail on Linux.
	return s, err
}

// Serve reports ready, and then feeds the watchdog whenever alive returns, until ctx ends.
func (s Systemd) Serve(ctx context.Context, alive func()) error {
	if s.socket == "" {
		return nil
	}
	if err := s.notify(daemon.SdNotifyReady); err != nil {
		return fmt.Errorf("notify systemd: %w", err)
	}
	for tick := time.Tick(s.watchdog / 4); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
		alive()
		if err := s.notify(daemon.SdNotifyWatchdog); err != nil {
			log.FromContext(ctx).Error(err, "Failed to feed systemd's watchdog")
		}
	}
}

func (s Systemd) notify(state string) error {
	conn, err := net.Dial("unixgram", s.socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Write([]byte(state))
	return err
}
