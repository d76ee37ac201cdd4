package checkpoint

import (
	"cmp"
	"fmt"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/checkpoint/facade"
	"drover.dev/drover/checkpoint/proc"
)

// facadeWaivers has the word by which an owner does without each need, in the order in which they are reported.
var facadeWaivers = []struct {
	need facade.Need
	word allow.Word
}{{facade.NeedFileIdentity, allow.FileIdentity}, {facade.NeedStartTime, allow.StartTime}}

// FacadeReliance says what would go wrong on a target without the facade, and is not allowed to. It is empty if nothing would.
func (p Pod) FacadeReliance() (string, error) {
	for _, c := range p.Containers {
		var survey *facade.Survey
		listed, err := c.descriptors()
		if err == nil {
			survey, err = facade.Take(p.Sandbox, listed)
		}
		if proc.Gone(err) {
			continue
		} else if err != nil {
			return "", err
		}
		survey.Close()
		if reliance := p.reliance(c, survey); reliance != "" {
			return reliance, nil
		}
	}
	return "", nil
}

func (p Pod) reliance(c Container, survey *facade.Survey) string {
	for _, waiver := range facadeWaivers {
		if evidence := survey.Evidence(waiver.need); evidence != "" && !p.Allowed.Has(waiver.word) {
			return fmt.Sprintf("in container %s, %s (%s)", c.Name, evidence, waiver.word.Hint())
		}
	}
	return ""
}

// noteFacades surveys the frozen pod beside its dump, and adds the notes to each container's images below dir.
func (p Pod) noteFacades(dir string, tables Descriptors, dump func() error) error {
	surveys := make([]*facade.Survey, len(p.Containers))
	var group errgroup.Group
	for i, c := range p.Containers {
		group.Go(func() (err error) { surveys[i], err = facade.Take(p.Sandbox, tables[c.Name]); return err })
	}
	err := cmp.Or(dump(), group.Wait())
	for i, c := range p.Containers {
		if surveys[i] == nil {
			continue
		}
		if err == nil {
			if err = surveys[i].Write(containerDir(dir, c.Name).Images(), p.reliance(c, surveys[i])); err != nil {
				err = fmt.Errorf("container %s: %w", c.Name, err)
			}
		}
		surveys[i].Close()
	}
	return err
}
