package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"drover.dev/drover/hack/lab/supervisor"
)

// systemd is the Services of a virtual machine. Each service has a unit there, to which Apply adds a drop-in.
type systemd struct{ machine *Machine }

// specPrefix begins the drop-in's first line, which records the Spec.
const specPrefix = "# "

func dropInPath(name string) string { return "/etc/systemd/system/" + name + ".service.d/lab.conf" }

// dropIn leaves the unit's own command line if spec has none.
func dropIn(spec supervisor.Spec) ([]byte, error) {
	record, err := json.Marshal(spec)
	text := fmt.Appendf(nil, "%s%s\n[Service]\nStandardOutput=append:%s/%s.log\n", specPrefix, record, supervisor.LogDir, spec.Name)
	for _, assignment := range spec.Env {
		text = fmt.Appendf(text, "Environment=%s\n", unitWords(assignment))
	}
	if len(spec.Command) > 0 {
		// The colon turns off the expansion of variables.
		text = fmt.Appendf(text, "ExecStart=\nExecStart=:%s %s\n", spec.Command[0], unitWords(spec.Command[1:]...))
	}
	return text, err
}

// LogToFile makes a virtual machine's service, whose unit may come later, write to its LogPath.
func (m *Machine) LogToFile(ctx context.Context, service string) error {
	content, err := dropIn(supervisor.Spec{Name: service})
	if err != nil {
		return err
	}
	return m.Install(ctx, dropInPath(service), content, 0o644)
}

func unitWords(words ...string) string {
	var quoted []string
	for _, word := range words {
		quoted = append(quoted, strconv.Quote(strings.ReplaceAll(word, "%", "%%")))
	}
	return strings.Join(quoted, " ")
}

func (s systemd) Apply(spec supervisor.Spec) error {
	status, err := s.Status(spec.Name)
	if err != nil {
		return err
	}
	if reflect.DeepEqual(status.Spec, spec) {
		return s.Start(spec.Name)
	}
	content, err := dropIn(spec)
	if err != nil {
		return err
	}
	if err := s.machine.Install(context.Background(), dropInPath(spec.Name), content, 0o644); err != nil {
		return err
	}
	// Enabling also reloads the units.
	_, err = s.script(`systemctl enable "$1"; systemctl restart "$1"`, spec.Name)
	return err
}

func (s systemd) Start(name string) error {
	_, err := s.machine.Run(context.Background(), "systemctl", "start", name)
	return err
}

func (s systemd) Stop(name string) error {
	_, err := s.machine.Run(context.Background(), "systemctl", "stop", name)
	return err
}

func (s systemd) Kill(name string) error {
	_, err := s.script(`
		pid=$(systemctl show --property=MainPID --value "$1")
		[ "$pid" != 0 ] || exit 0
		kill -KILL "$pid"
		while [ -e "/proc/$pid" ]; do sleep 0.05; done`, name)
	return err
}

func (s systemd) Status(name string) (status supervisor.Status, err error) {
	output, err := s.script(`[ -e "$2" ] || exit 0; systemctl show --property=MainPID --value "$1"; head -1 "$2"`, name, dropInPath(name))
	if err != nil || output == "" {
		return status, err
	}
	pid, record, _ := strings.Cut(output, "\n"+specPrefix)
	if status.PID, err = strconv.Atoi(pid); err != nil {
		return status, err
	}
	return status, json.Unmarshal([]byte(record), &status.Spec)
}

func (s systemd) script(text string, args ...string) (string, error) {
	return s.machine.Run(context.Background(), "sh", append([]string{"-ec", text, "sh"}, args...)...)
}
