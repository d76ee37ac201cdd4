package nodesetup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/cespare/xxhash/v2"

	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/nodesetup/containerdconf"
)

const (
	// attemptFile exists from before containerd is restarted until it has come back with the runtime. Its first line
	// sums up what was tried, and the rest says how that ended.
	attemptFile = "/etc/drover/failed-restart"
	retryHint   = "Mend the cause and run `drover-agent install`. To try again with nothing changed, first remove " + attemptFile + "."

	// RestoreCommand is the command of drover-agent that calls RestoreRuntime.
	RestoreCommand = "restore-runtime"
)

// change gives containerd the drover runtime.
type change struct {
	files containerdconf.Files
	// restarts is false if containerd runs with those files already.
	restarts bool
	// inputs sums up all that decides whether it works.
	inputs string
}

// plan changes nothing. It refuses a restart that has failed before.
func (d daemon) plan(now facts, dropIn string) (c change, err error) {
	if c.files, err = d.withRuntime(dropIn); err != nil {
		return c, err
	}
	c.restarts = !now.hasRuntime
	for path, want := range c.files {
		text, _ := layout.Read(path) // Writing it meets the same error.
		c.restarts = c.restarts || text != want
	}
	config, configErr := containerdconf.Read(d.Config)
	c.inputs = fmt.Sprintf("%x", xxhash.Sum64String(fmt.Sprint(d, now.version, config.Text, c.files)))
	tried, outcome, err := lastAttempt()
	if c.restarts && tried == c.inputs {
		return c, fmt.Errorf("containerd is not restarted again, since the same change failed before: %s\n%s", outcome, retryHint)
	}
	return c, errors.Join(configErr, err)
}

func lastAttempt() (inputs, outcome string, err error) {
	text, err := layout.Read(attemptFile)
	inputs, outcome, _ = strings.Cut(text, "\n")
	return inputs, outcome, err
}

// addRuntime plans afresh, since the node may have waited long for its turn.
func (d daemon) addRuntime(ctx context.Context, dropIn string) (restarted bool, err error) {
	now, err := d.ask(ctx)
	if err != nil {
		return false, err
	}
	c, err := d.plan(now, dropIn)
	if err != nil {
		return false, err
	}
	note := func(text string) error { _, err := apply(containerdconf.Files{attemptFile: text}); return err }
	if !c.restarts {
		return false, note("")
	}
	if err := note(c.inputs + "\nthe installer was killed before containerd came back"); err != nil {
		return false, err
	}
	if restarted, err = d.reconfigure(ctx, c.files, now.hasRuntime, true); err != nil && restarted && ctx.Err() == nil {
		return restarted, errors.Join(err, note(c.inputs+"\n"+err.Error()))
	}
	return restarted, errors.Join(err, note(""))
}

// setHook says whether systemd is to call RestoreRuntime before each start of containerd. A template needs no such care.
func (d daemon) setHook(ctx context.Context, wanted bool) error {
	file, text := filepath.Join(filepath.Dir(agentUnitFile), strings.TrimSuffix(d.Unit, ".service")+".service.d", "drover.conf"), ""
	if wanted && !d.templated() {
		text = "# Written by drover-agent install. Keeps the drover runtime in a configuration that was written anew.\n" +
			"[Service]\nExecStartPre=-" + filepath.Join(layout.Root, layout.Agent) + " " + RestoreCommand + "\n"
	}
	changed, err := apply(containerdconf.Files{file: text})
	if err != nil || len(changed) == 0 {
		return err
	}
	_ = os.Remove(filepath.Dir(file)) // Only if it is empty.
	_, err = systemctl(ctx, "daemon-reload")
	return err
}

// RestoreRuntime makes the configuration of a containerd that is about to start have the drover runtime, as Install
// would. It stays out of the way of a restart by Install, and does not repeat one that failed.
func RestoreRuntime() error {
	record, err := readReceipt()
	if err != nil || record.Containerd.Config == "" {
		return err
	}
	if firstExisting(attemptFile) != "" {
		return errors.New("containerd's configuration is left alone while there is " + attemptFile)
	}
	dropIn, err := readRooted(os.DirFS(layout.Root), layout.DropIn)
	if err != nil {
		return err
	}
	files, err := containerdconf.Add(record.Containerd.Config, dropIn)
	if err == nil {
		_, err = apply(files)
	}
	return err
}
